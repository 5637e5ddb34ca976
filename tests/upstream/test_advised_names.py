"""Each flag and field that our advice names is one that the framework takes."""

import json
import re
import subprocess
import sys

from advice import BRIDGE, MEGATRON, TORCHTITAN, advice, fields_in, flags_in
from installed import JOBS, needs, release


def unknown(framework, names):
    command = [sys.executable, JOBS / "unknown_names.py", framework]
    out = subprocess.check_output(command, input=json.dumps(sorted(names)), text=True)
    return set(map(tuple, json.loads(out.splitlines()[-1])))


@needs("megatron-core")
def test_megatrons_flags():
    names = flags_in(advice(MEGATRON, "megatron")) | flags_in(advice(["megatron"]))
    wrong = {("--fp8-formats", ""), ("--fp8-recipe", "rowwise")}

    assert len(names) > 25 and ("--fp8-recipe", "blockwise") in names
    assert unknown("megatron", names | wrong) == wrong


@needs("megatron-bridge")
def test_bridges_fields():
    names = fields_in(advice(BRIDGE, "megatron_bridge"))
    wrong = {("model.fp8_format", ""), ("model.cuda_graph_impl", "te"), ("train.fp8", "")}

    assert len(names) > 25 and ("mixed_precision.fp4", "e2m1") in names
    assert unknown("bridge", names | wrong) == wrong


@needs("torchtitan")
def test_torchtitans_settings():
    is_newest = release("torchtitan") == "0.4"
    text = advice(TORCHTITAN[release("torchtitan")], "torchtitan" if is_newest else None)
    names = {(flag, "") for flag, _ in flags_in(text)}
    if is_newest:
        # Only its experiment with torchft has fault_tolerance.
        names |= {each for each in fields_in(text) if each[0].startswith("training.")}
        names |= {(name, "") for name in re.findall(r"\b[A-Z]\w+(?:Converter|Transform)\b", text)}
    wrong = {("training.batch", "")}

    assert len(names) > 2
    assert unknown("torchtitan", names | wrong) == wrong
