"""Audits every example for real. With RECORD=1, the audits replace the recordings."""

import os
import shlex
import shutil

import pytest
from cases import CASES, assert_expected
from support import EXAMPLES, RECORDINGS, fp4audit


@pytest.mark.parametrize("name", CASES)
def test_example(name, tmp_path):
    audit = tmp_path / f"{name}.fp4audit"

    result = fp4audit(
        "check", "--format", "json", "--save", audit, *shlex.split(CASES[name]["run"]), cwd=EXAMPLES
    )

    assert_expected(CASES[name], result)
    if os.environ.get("RECORD"):
        shutil.copy(audit, RECORDINGS)


def test_doctor_proves_every_recipe_of_this_gpu(tmp_path):
    result = fp4audit("doctor", cwd=tmp_path)

    assert result.code == 0, result.stdout
    assert "numbers ok" in result.text
    assert "current ok recognised as FP8 (dense, grouped, graphed)" in result.text
    assert fp4audit("doctor", tmp_path / "fp4audit-doctor.tar.xz").stdout == result.stdout


@pytest.mark.parametrize(
    ("options", "code"),
    [("--warmup 9", 0), ("--warmup 9 --no-numerics", 0), ("--warmup 12 --no-numerics", 3)],
)
def test_script_that_ends_before_the_audit_does(tmp_path, options, code):
    result = fp4audit(
        "check", *options.split(), "--save", tmp_path, EXAMPLES / "accumulation.py", "cached"
    )

    assert result.code == code, result.stdout
    assert "fc1" in result.text


def test_torchtitan_is_told_how_to_turn_its_graphs_off(tmp_path):
    (tmp_path / "torchtitan.py").write_text('"""Constructed: only its name matters."""')
    job = f"import torchtitan, runpy; runpy.run_path({str(EXAMPLES / 'whole_step_graph.py')!r})"
    (tmp_path / "train.py").write_text(job)
    search_path = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    options = ("--profiler", "torch", "--format", "json")

    result = fp4audit("check", *options, "train.py", cwd=tmp_path, env={"PYTHONPATH": search_path})

    assert (result.code, "training.disable_cuda_graphs" in result.gaps) == (3, True)
