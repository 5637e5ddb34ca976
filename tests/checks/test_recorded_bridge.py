"""Megatron-Bridge's performance recipes, cut to size: healthy, and with a fault in one layer."""

import pytest
from support import ROOT, fp4audit

MODELS = ("qwen", "deepseek", "nemotron", "tp")
FAULTY_LAYERS = {
    "graph_fp8": "decoder.layers.1.mlp.linear_fc2",
    "graph_mxfp8": "decoder.layers.1.mlp.linear_fc2",
    "tp_fp8": "decoder.layers.1.self_attention.linear_proj",
    "qwen_fp8": "decoder.layers.1.mlp.experts.linear_fc2",
    "deepseek_fp8": "mtp.layers.0.mtp_model_layer.self_attention.linear_proj",
    "nemotron_fp8": "decoder.layers.0.mixer.out_proj",
}


def report(name):
    path = ROOT / "tests" / "data" / "bridge" / f"{name}.fp4audit.xz"
    return fp4audit("report", "--format", "json", path)


@pytest.mark.parametrize(
    ("model", "precision"),
    [("graph", "fp8"), ("graph", "mxfp8"), *((x, y) for x in MODELS for y in ("fp8", "nvfp4"))],
)
def test_a_recipe_passes_with_all_its_numbers_judged(model, precision):
    result = report(f"{model}_{precision}")

    assert (result.code, result.json["numbers_judged"]) == (0, 1)
    assert precision in {gemm["executed"] for gemm in result.json["gemms"]}


@pytest.mark.parametrize(("name", "layer"), FAULTY_LAYERS.items())
def test_a_fault_is_found_in_its_layer_alone(name, layer):
    result = report(f"{name}_fault")

    errors = [each for each in result.json["findings"] if each["severity"] == "error"]
    assert [(each["rule"], each["modules"]) for each in errors] == [("wrong-result", [layer])]


def test_a_recipe_is_rehearsed_as_shipped_without_its_transport():
    result = report("deepseek_rehearsal")

    assert (result.code, result.json["numbers_judged"]) == (0, 1)
    assert "Rehearsed without HybridEP" in " ".join(result.json["notes"])


def test_a_template_keeps_its_numbers_in_the_evidence():
    (*_, finding) = report("deepseek_fp8").findings("unfused-quantization")

    assert finding["evidence"][0].startswith("executed as cast_transpose_general_kernel<4, 4, __nv")
