"""Faults of gradients and weights, with their twins. With RECORD=1, the audits are kept."""

import lzma
import os
import re
import subprocess
import sys

import pytest
from blackwell.record import HOW, environment
from gradient_cases import AUDITS, CASES, FOLDER, assert_expected
from support import fp4audit, saved

from fp4audit.audit import store


def launch(name):
    case = CASES[name]
    launcher = ["../stock/share-gpu", str(case["ranks"])] if "ranks" in case else [sys.executable]
    variables = environment() | {"STAND_IN_FAULT": case["stand_in"]} if "stand_in" in case else {}
    return [*launcher, "job.py", *case["run"].split()], variables


@pytest.mark.parametrize("name", CASES)
def test_job(name, tmp_path):
    (command, variables), audit = launch(name), tmp_path / "run.fp4audit"
    options = ("--format", "json", "--save", audit)

    result = fp4audit("check", *options, "--", *command, cwd=FOLDER, env=variables)

    assert_expected(name, result)
    if os.environ.get("RECORD"):
        audit = saved(store.load(audit), tmp_path, HOW) if variables else audit
        (AUDITS / f"{name}.fp4audit.xz").write_bytes(lzma.compress(audit.read_bytes()))


# The last draws random numbers in its graph. Steps 13 and 14 run once the graphs are restored.
@pytest.mark.parametrize("name", ["layer_graphs", "iteration_graph", "nvfp4_iteration_graph"])
def test_a_look_inside_graphs_changes_no_loss(name, tmp_path):
    command, variables = launch(name)
    options = {
        "cwd": FOLDER,
        "env": os.environ | variables,
        "stdout": subprocess.PIPE,
        "text": True,
    }

    with subprocess.Popen(command, **options) as bare:
        result = fp4audit("check", "--save", tmp_path, "--", *command, cwd=FOLDER, env=variables)
        losses = re.findall(r"loss 0x\S+", bare.stdout.read())

    assert len(losses) == 14
    assert re.findall(r"loss 0x\S+", result.stderr) == losses
    assert "numbers judged for 100%" in result.text
