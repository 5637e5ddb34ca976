"""What accelerate's and BioNeMo's settings ask for, and how such jobs crash."""

import importlib.util
import sys

import pytest
from scripts import CHECK, training
from support import JOBS, fp4audit, needs_torch

from fp4audit.audit import store

pytestmark = needs_torch
needs_accelerate = pytest.mark.skipif(
    not importlib.util.find_spec("accelerate"), reason="needs accelerate"
)
# As `accelerate launch` exports them, which it does only beside Transformer Engine.
LAUNCHED = {
    "ACCELERATE_FP8_BACKEND": "TE",
    "ACCELERATE_FP8_FORMAT": "E4M3",
    "ACCELERATE_FP8_AMAX_HISTORY_LEN": "32",
    "ACCELERATE_FP8_AMAX_COMPUTE_ALGO": "most_recent",
    "ACCELERATE_FP8_MARGIN": "0",
}


def audit_of(folder, *arguments, env=None):
    fp4audit(*CHECK, "--save", "run.fp4audit", *arguments, cwd=folder, env=env)
    return store.load(folder / "run.fp4audit")


@pytest.mark.parametrize(
    ("job", "asked", "declared"),
    [
        ("-,fp8,fp8 DelayedScaling", ["fp8"], ["bf16", None, None]),
        ("fp4,fp8,- MXFP8BlockScaling", ["nvfp4"], [None, "mxfp8", "bf16"]),
        ("-,-,- None fp8_layers=[1,2]", ["fp8"], [None, None, "bf16"]),
        ("-,-,- None fp8_layers=[1,2] fp8_config.enabled=false", [], [None, None, None]),
    ],
    ids=["high ends", "three formats", "never enabled", "a baseline"],
)
def test_a_models_list_of_precisions_is_its_plan(tmp_path, job, asked, declared):
    audit = audit_of(tmp_path, JOBS / "stand_ins" / "as_bionemo.py", *job.split())

    assert [request.precision for request in audit.requests] == asked
    assert [layer.declared for layer in audit.layers] == declared


@needs_accelerate
@pytest.mark.parametrize("launched", ["fp8", "bf16"])
def test_the_launchers_recipe_is_asked_for_though_the_script_says_bf16(tmp_path, launched):
    training(tmp_path, "import accelerate; accelerate.Accelerator(mixed_precision='bf16')")
    environment = LAUNCHED | {"ACCELERATE_MIXED_PRECISION": launched}

    audit = audit_of(tmp_path, "train.py", env=environment)

    recipe = {each.name: each.value for each in audit.options if each.name.startswith("recipe.")}
    wanted = {"recipe.fp8_format": "E4M3", "recipe.amax_history_len": "32"}
    assert ([request.precision for request in audit.requests], recipe) == (
        (["fp8"], wanted) if launched == "fp8" else ([], {})
    )


@needs_accelerate
def test_the_jobs_own_error_is_quoted_whole_and_not_its_launchers(tmp_path):
    training(tmp_path, each_step="raise ValueError('These differ:\\n- bf16.enabled\\n- lr')")
    launch = (sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "train.py")

    gaps = audit_of(tmp_path, "--", *launch).gaps

    assert any(
        gap.message.endswith("ValueError: These differ: - bf16.enabled - lr") for gap in gaps
    )


def test_a_check_saves_its_expect(tmp_path):
    audit_of(tmp_path, "--expect", "mxfp8", training(tmp_path))

    text = fp4audit("report", "run.fp4audit", cwd=tmp_path).text

    assert "requested MXFP8, by --expect of its check" in text
