"""Runs NVFP4 and MXFP8 jobs on the stand-in. With RECORD=1, they replace the recordings."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from blackwell.record import CASES, HERE, environment, record
from blackwell.verdicts import RUNS, assert_expected, judged
from support import fp4audit


def accuracy(*arguments):
    done = subprocess.run(
        [sys.executable, "accuracy.py", *arguments],
        cwd=HERE / "jobs",
        env=os.environ | environment(),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_job(name, tmp_path):
    if name.startswith("megatron") and "MEGATRON" not in os.environ:
        pytest.skip("needs a checkout of Megatron-LM, named by MEGATRON")

    archive = record(name, tmp_path)

    assert_expected(name, judged(name, archive))
    if os.environ.get("RECORD"):
        shutil.copy(archive, RUNS)


# One GEMM of normal data is off by about 0.15 and 0.04, and errors add up over an MLP.
@pytest.mark.parametrize(
    ("recipe", "least", "most"), [("nvfp4", 0.09, 0.32), ("mxfp8", 0.02, 0.07)]
)
def test_each_layer_is_as_far_from_bf16_as_its_recipe_puts_it(recipe, least, most):
    for layer, errors in accuracy(recipe).items():
        assert least < min(errors) <= max(errors) < most, layer


def test_the_bytes_are_those_of_the_libraries_own_references():
    assert set(accuracy("bytes").values()) == {True}


def test_doctor_proves_both_formats(tmp_path):
    result = fp4audit("doctor", cwd=tmp_path, env=environment())

    assert result.code == 0, result.stdout
    for recipe in ("mxfp8", "nvfp4"):
        assert f"{recipe} ok recognised as {recipe.upper()}" in result.text


def test_bench_times_and_confirms_both_formats(tmp_path):
    options = ("--shapes", "512x512x512,512x512x512/2", "--rounds", 1, "--format", "json")

    result = fp4audit("bench", *options, cwd=tmp_path, env=environment())

    assert (result.code, len(result.json["shapes"])) == (0, 2), result.stderr
    for shape in result.json["shapes"]:
        confirmed = [figure["recipe"] for figure in shape["figures"] if figure["confirmed"]]
        assert (confirmed.count("mxfp8"), confirmed.count("nvfp4")) == (2, 2)
