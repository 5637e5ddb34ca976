"""Real audits of the examples, judged again without a GPU."""

import re
import shlex

import pytest
from cases import CASES, assert_expected
from support import RECORDINGS, fp4audit, recording
from traffic import audit_of


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    words = shlex.split(CASES[name]["run"])
    options = words[:2] if words[0] == "--expect" else []

    result = fp4audit("report", "--format", "json", *options, RECORDINGS / f"{name}.fp4audit")

    assert_expected(CASES[name], result)
    assert result.json["run"]["constructed"] is None


@pytest.mark.parametrize("path", sorted(RECORDINGS.iterdir()), ids=lambda path: path.stem)
def test_recording_names_no_folder(path):
    assert not re.search(rb"/(tmp|home|root|opt|usr|work)/", path.read_bytes())


def test_nvml_readings_are_real():
    audit = recording("clean_current")
    (rank,) = audit.ranks
    measured = [sample for sample in audit.samples if sample.phase == "measured"]

    assert rank.allocator_peak_bytes < rank.nvml_peak_bytes < 2 * rank.allocator_peak_bytes
    assert measured
    assert all(1000 < sample.sm_mhz < 2500 and sample.watts > 50 for sample in measured)


def test_a_failure_reads_as_layer_cause_evidence_and_fix():
    result = fp4audit("report", RECORDINGS / "outside_autocast.fp4audit", env={"COLUMNS": "80"})

    for line in (
        "error[precision-fallback]: 4 linear layers ran in BF16, but FP8 was requested",
        "layers.3.{self_attention.layernorm_qkv, self_attention.proj, layernorm_mlp.fc1,",
        "passes Fprop, Dgrad, Wgrad",
        "cause called outside te.autocast, at outside_autocast.py:12",
        "dispatched with bf16 x bf16 operands executed as nvjet_",
        "cuBLASLt: [cublasLtMatmul] Adesc=[type=R_16BF",
        "fix widen the autocast [[precision]] # if this is meant, add to fp4audit.toml",
        'modules = ["layers.3.*"] expect = "bf16"',
        "FAIL: 1 error",
    ):
        assert line in result.text
    assert max(map(len, result.stdout.splitlines())) <= 80
    wide = fp4audit("report", RECORDINGS / "outside_autocast.fp4audit", env={"COLUMNS": "100"}).text
    assert "TE: [INFO | DotProductAttention]: Running with FusedAttention backend" in wide


def test_a_recipe_that_a_recomputation_lost_is_not_offered_as_a_plan():
    result = fp4audit("report", "--format", "json", RECORDINGS / "torch_checkpoint.fp4audit")

    (finding,) = result.findings("precision-fallback")
    assert "te.checkpoint" in finding["fix"] and "[[precision]]" not in finding["fix"]


@pytest.mark.parametrize("name", ["outside_autocast", "unconverted_mlp"])
def test_a_fallbacks_cost_is_measured(name):
    result = fp4audit("report", RECORDINGS / f"{name}.fp4audit")

    assert re.search(r"cost about [\d.]+ ms of a [\d.]+ ms step \(measured\)", result.text)


def test_a_pass_shows_its_evidence():
    result = fp4audit("report", RECORDINGS / "clean_current.fp4audit")

    assert "GEMM work 96.0% FP8, 4.0% BF16" in result.text
    assert "warning" not in result.text
    assert result.text.endswith("PASS: FP8 ran as requested, covers precision only")


def test_kernels_and_operands_agree_in_every_recording():
    gemms = [gemm for name in CASES for gemm in recording(name).gemms if gemm.backend != "emulated"]

    assert len(gemms) > 1000
    assert not [gemm for gemm in gemms if gemm.executed != gemm.dispatched and gemm.module]


def test_each_cast_goes_to_the_layer_that_it_feeds():
    casts = {(g.module, g.pass_): g.quantize_us for g in recording("clean_current").gemms}
    mlp = "layers.1.layernorm_mlp"

    # Both weights are cast before fc1 runs. fc2 takes the wide activation, fc1 the wide gradient.
    assert casts[f"{mlp}.fc2", "fprop"] > casts[f"{mlp}.fc1", "fprop"]
    assert casts[f"{mlp}.fc1", "dgrad"] > 2 * casts[f"{mlp}.fc2", "dgrad"]
    assert casts[f"{mlp}.fc1", "wgrad"] == casts["lm_head", "fprop"] == 0


def test_the_experts_pay_for_removing_their_padding():
    casts = {(g.module, g.pass_): g.quantize_us for g in audit_of("expert_parallel").gemms}
    first, second = (casts[f"decoder.layers.{n}.self_attention.linear_qkv", "fprop"] for n in "01")

    # These are the GEMMs that run next.
    assert second == pytest.approx(first, rel=0.2)
    assert casts["decoder.layers.1.mlp.router", "dgrad"] == casts["output_layer", "fprop"] == 0
    assert casts["decoder.layers.1.mlp.experts.linear_fc1", "wgrad"] > 0


def test_fail_on_warning():
    path = RECORDINGS / "small_gemms.fp4audit"

    assert [
        fp4audit("report", *option, path).code for option in ((), ("--fail-on", "warning"))
    ] == [0, 1]


def test_a_gemm_that_the_probe_did_not_see_rules_out_a_pass():
    """Recorded by the first release, which could not see Triton's kernels."""
    result = fp4audit("report", "--format", "json", RECORDINGS / "custom_kernel.fp4audit")

    assert result.code == 3
    assert re.search(r"unknown purpose.*tiles.*the weights of layers\.0\.1\.", result.gaps)
