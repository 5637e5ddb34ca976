"""The numbers of compiled layers, right and wrong, in real jobs on the CPU."""

import re
import subprocess
import sys

import pytest
from scripts import CHECK, gaps_beside_the_gpu, torchrun
from support import JOBS, fp4audit, needs_torch

pytestmark = needs_torch
JOB = JOBS / "compiled_layers.py"


def launch(words, ranks):
    return [
        *(torchrun(f"--nproc-per-node {ranks}").split() if ranks else [sys.executable]),
        JOB,
        *words.split(),
    ]


def check(folder, words, ranks=0):
    return fp4audit(*CHECK, "--", *launch(words, ranks), cwd=folder)


def reasons(result):
    return {row["unjudged"] for row in result.json["numerics"]} - {None}


def in_both_blocks(name):
    return [f"layers.{number}.{name}" for number in range(2)]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("inductor rescaled", 0),
        ("whole shared", 0),
        ("recomputed", 0),
        ("sharded selective", 2),
        ("whole replicated", 1),
    ],
)
def test_healthy_layers_are_all_judged(tmp_path, words, ranks):
    result = check(tmp_path, words, ranks)

    assert result.json["numbers_judged"] == 1
    assert not result.findings("wrong-result")
    assert not gaps_beside_the_gpu(result)


@pytest.mark.parametrize(
    ("words", "reason"),
    [("stateful dropout", None), ("own_masks", "random"), ("starved", "memory")],
)
def test_the_job_is_the_bare_job_and_is_not_compiled_again(tmp_path, words, reason):
    result = check(tmp_path, words)
    alone = {"capture_output": True, "text": True, "check": True}
    bare = subprocess.run(launch(words, 0), **alone).stdout.splitlines()

    assert len(set(bare)) == 12
    assert re.findall("state .*", result.stderr) == bare
    assert reasons(result) == {reason} - {None}
    assert not result.findings("wrong-result")


def test_a_fault_of_the_source_names_its_layer_whatever_the_order_of_definition(tmp_path):
    result = check(tmp_path, "whole clipped")

    (finding,) = result.findings("wrong-result")
    assert (result.code, finding["modules"]) == (1, in_both_blocks("second"))
    assert finding["passes"] == ["dgrad", "wgrad"]
    assert "casts and scales" in finding["cause"]


@pytest.mark.parametrize(
    ("words", "layer", "pass_"),
    [
        ("wrong_scale selective", "up", "fprop"),
        ("after_fprop rescaled", "down", "fprop"),
        ("after_wgrad", "down", "wgrad"),
    ],
)
def test_a_fault_of_the_compiler_does_not_vanish(tmp_path, words, layer, pass_):
    result = check(tmp_path, words)

    (finding,) = result.findings("wrong-result")
    assert (result.code, finding["modules"]) == (1, in_both_blocks(layer))
    assert finding["passes"] == [pass_]
    assert "the compiled code goes wrong" in finding["cause"]


@pytest.mark.parametrize(
    ("words", "ranks", "reason"),
    [("collective", 2, "collectives"), ("inductor routed", 0, "sensitive")],
)
def test_a_region_that_cannot_be_repeated_is_unjudged(tmp_path, words, ranks, reason):
    result = check(tmp_path, words, ranks)

    assert (result.code, reasons(result)) == (3, {reason})
    assert not result.findings("wrong-result")
    assert "TORCHDYNAMO_DISABLE=1" in result.gaps
