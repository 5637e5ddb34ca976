"""Experts in one tensor, computed weights and cut backward paths, in real jobs on the CPU."""

import re
import subprocess
import sys

import pytest
from scripts import CHECK, write
from support import JOBS, fp4audit, needs_torch

from fp4audit.probe import events
from fp4audit.readers.run_folder import RunFolder

pytestmark = needs_torch
JOB = JOBS / "stacked_layers.py"
HEALTHY = ["square", "wide", "inputs_first", "parametrized", "frozen", "first"]
WRONG = {("neighbours_scales", "fprop"), ("short_groups", "wgrad"), ("raw", "fprop")}
CUT = {"no_dgrad", "detached", "frozen_without_graph"}
KINDS = [*HEALTHY, *sorted(name for name, _ in WRONG), *sorted(CUT), "frozen_teacher"]


def check(folder, *arguments):
    return fp4audit(*CHECK, "--save", "run.fp4audit", "--keep-trace", *arguments, cwd=folder)


def cut_layers(folder):
    (record,) = RunFolder(folder / "run.trace").records
    names = {layer.id: layer.module for layer in record.of(events.Layer)}
    return {names[each.layer] for each in record.of(events.Numbers) if each.unjudged == "cut"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def result(folder):
    return check(folder, JOB, *KINDS)


def test_healthy_layers_have_their_recipes_error(result):
    rows = [row for row in result.json["numerics"] if row["module"] in HEALTHY]

    assert len(rows) == 3 * len(HEALTHY) - 2
    for row in rows:
        assert row["error"] == pytest.approx(row["recipe_error"], rel=0.1), row
    assert not result.findings("out-of-range")


def test_wrong_results_name_their_layers_and_passes(result):
    named = {name for finding in result.findings("wrong-result") for name in finding["modules"]}
    wrong = {(r["module"], r["pass"]) for r in result.json["numerics"] if (r["error"] or 0) > 0.1}

    assert wrong == WRONG
    assert named == {name for name, _ in WRONG}


def test_no_weight_is_worked_out_again(result):
    bare = subprocess.run([sys.executable, JOB, *KINDS], capture_output=True, text=True, check=True)

    assert len(set(bare.stdout.splitlines())) == 12
    assert re.findall("state .*", result.stderr) == bare.stdout.splitlines()


@pytest.mark.usefixtures("result")
def test_layers_that_cut_the_backward_path(folder):
    assert cut_layers(folder) == CUT


def test_a_compiled_layer_that_cuts_the_backward_path(tmp_path):
    check(tmp_path, JOBS / "compiled_layers.py", "cut")

    assert cut_layers(tmp_path) == {"layers.0.second", "layers.1.second"}


def test_a_product_of_activations_is_not_given_to_a_weight_of_its_sizes(tmp_path):
    script = """
import torch
class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = torch.nn.Parameter(torch.randn(32, 32))
    def forward(self, x):
        return (x @ (x * x).T) @ (self.mixer @ torch.eye(32)).tanh()
model = torch.nn.Sequential(torch.nn.Embedding(50, 32), Attention())
for _ in range(12):
    model(torch.arange(32)).sum().backward()
"""
    result = check(tmp_path, write(tmp_path, "job.py", script))

    calls = {g["module"]: g["calls"] for g in result.json["gemms"] if g["pass"] == "fprop"}
    assert calls == {"1": 10, "1.matmul": 5}


SPARE_ROWS = """\
import sys, torch
class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 64, 32, dtype=torch.bfloat16))
    def forward(self, x):
        ends = torch.tensor([48, 160], dtype=torch.int32)
        if sys.argv[1] == "weights_first":
            return torch._grouped_mm(self.weight, x.T, ends).T[:160]
        return torch._grouped_mm(x, self.weight.mT, ends)[:160]
model = torch.nn.Sequential(Experts())
while True:
    model(torch.randn(256, 32, dtype=torch.bfloat16, requires_grad=True)).square().sum().backward()
"""


@pytest.mark.parametrize("order", ["tokens_first", "weights_first"])
def test_spare_rows_of_torchs_grouped_gemms_are_no_work(tmp_path, order):
    gemms = check(tmp_path, write(tmp_path, "train.py", SPARE_ROWS), order).json["gemms"]

    assert [sorted(gemm[size] for size in "mkn") for gemm in gemms] == 3 * [[32, 64, 160]]
    assert {gemm["module"] for gemm in gemms} == {"0"}


def test_layers_whose_saved_tensors_are_moved_are_judged_alike(tmp_path, result):
    hooks = "torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), torch.clone)"
    text = f"import runpy, sys, torch\nsys.path.append({str(JOBS)!r})\n"
    text += f"with {hooks}:\n    runpy.run_path({str(JOB)!r})\n"

    moved = check(tmp_path, write(tmp_path, "train.py", text), *KINDS)

    assert moved.json["numerics"] == result.json["numerics"]
