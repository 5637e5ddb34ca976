"""Real audits whose GEMMs are given constructed output types."""

from dataclasses import replace

import pytest
from support import ROOT, recording, report_on

from fp4audit.audit.model import Option
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job

RULE = "fp32-activations"


def with_fp32(audit, is_wide):
    for gemm in audit.gemms:
        gemm.output_type = "fp32" if is_wide(gemm) else "bf16"
    return replace(audit, format=None)


@pytest.mark.parametrize(
    ("name", "options", "fix"),
    [
        ("clean_current", [], "torch.autocast"),
        ("clean_current", [Option("bionemo.plan", "listed")], "use_fp32_master_weights=true"),
        ("clean_current", [Option("accelerate.backend", "TE")], "dtype=torch.bfloat16"),
        ("megatron_expected", [], "`--bf16`"),
    ],
)
def test_they_are_named_with_the_setting_of_the_stack(tmp_path, name, options, fix):
    audit = with_fp32(recording(name), lambda gemm: True)
    audit.options += options

    (finding,) = report_on(audit, tmp_path).findings(RULE)

    low = {gemm.module for gemm in audit.gemms if gemm.executed == "fp8"}
    assert (finding["severity"], set(finding["modules"])) == ("note", low)
    assert fix in finding["fix"]


@pytest.mark.parametrize(
    "is_wide", [lambda gemm: gemm.pass_ == "wgrad", lambda gemm: gemm.module.endswith("proj")]
)
def test_fp32_gradients_or_a_few_wide_outputs_are_not(tmp_path, is_wide):
    result = report_on(with_fp32(recording("clean_current"), is_wide), tmp_path)

    assert (result.findings(RULE), RULE in result.json["unjudged"]) == ([], False)


def test_unrecorded_types_are_unjudged(tmp_path):
    assert RULE in report_on("clean_current", tmp_path).json["unjudged"]


def test_unfused_attention_tells_of_them_alone(tmp_path):
    audit = load_job([ROOT / "tests" / "data" / "frameworks" / "codonfm.fp4audit.xz"], Classifier())

    result = report_on(with_fp32(audit, lambda gemm: True), tmp_path)

    assert (result.findings(RULE), len(result.findings("attention-fallback"))) == ([], 1)
