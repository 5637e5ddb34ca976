"""NVFP4 and MXFP8 jobs, replayed. All were constructed on the stand-in in blackwell/."""

import functools
import lzma
import re
import shutil
from types import SimpleNamespace

import pytest
from blackwell.names import CUDNN
from blackwell.record import CASES, HERE, HOW
from blackwell.verdicts import RUNS, assert_expected, judged
from constructed import QKV, on_blackwell, row
from support import fp4audit, report_on

from fp4audit.audit import store
from fp4audit.probe.backends.recipes import describe_recipe

GROUPS = {"experts": 2, "fused_experts": 2, "fused_delayed": 2, "fused_dense": 1}
replayed = functools.cache(judged)


def audit_of(name, folder):
    fp4audit("report", "--save", folder / "saved.fp4audit", RUNS / f"{name}.tar.xz")
    return store.load(folder / "saved.fp4audit")


@pytest.mark.parametrize("name", CASES)
def test_a_run_fails_on_exactly_its_faulty_layers(name):
    assert_expected(name, replayed(name))


def test_the_runs_are_small_scrubbed_and_marked():
    archives = list(RUNS.glob("*.tar.xz"))

    assert {path.name.removesuffix(".tar.xz") for path in archives} == CASES.keys()
    assert sum(path.stat().st_size for path in archives) < 1_500_000
    for contents in (lzma.decompress(path.read_bytes()) for path in archives):
        assert not re.search(rb"/(tmp|home|root|opt|usr|work)/|PATH|GPU-[0-9a-f]{8}", contents)
    assert f"CONSTRUCTED: {HOW}" in fp4audit("report", RUNS / "custom.tar.xz").text


@pytest.mark.parametrize(("name", "element"), [("nvfp4", "e2m1"), ("mxfp8", "e4m3")])
def test_packed_and_fused_operands_have_their_layers_shapes(tmp_path, name, element):
    gemms = audit_of(name, tmp_path).gemms

    for layer, groups in GROUPS.items():
        for index, features in ((0, (256, 1024)), (2, (512, 256))):
            rows = [gemm for gemm in gemms if gemm.module == f"body.{layer}.{index}"]
            facts = [(g.forward_shape, g.groups, g.calls, g.operands) for g in rows]
            assert facts == [((768, *features), groups, 2, f"{element} x {element}")] * 3
            assert any("cudnn" in gemm.kernel for gemm in rows) == (layer != "experts")


def test_the_fused_mlps_variable_is_recorded(tmp_path):
    settings = audit_of("megatron_fused", tmp_path).run.settings

    assert settings["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] == "1"


def test_a_kernel_of_several_formats_is_advised_no_signature(tmp_path):
    shutil.unpack_archive(RUNS / "mxfp8.tar.xz", tmp_path, filter="data")

    result = fp4audit("report", "--format", "json", tmp_path / "runs" / "0" / "trace.sqlite")

    assert result.code == 3
    assert "only its operands can tell: run the job under `fp4audit check`" in result.gaps
    assert "signature" not in result.gaps


@pytest.mark.parametrize(("kernel", "is_advised"), [(None, False), ("my_gemm_kernel", True)])
def test_an_unseen_call_is_advised_a_signature_only_where_one_can_help(
    tmp_path, kernel, is_advised
):
    audit = audit_of("megatron_fused", tmp_path)
    for gemm in (gemm for gemm in audit.gemms if gemm.inferred):
        gemm.executed, gemm.dispatched, gemm.kernel = "unknown", None, kernel or gemm.kernel

    result = report_on(audit, tmp_path)

    assert (result.code, "signatures" in result.gaps) == (3, is_advised)


@pytest.mark.parametrize(("epilogue", "warns"), [("Quant", True), ("Dglu", False)])
def test_a_dgrad_with_the_activation_fused_in_may_be_slower(tmp_path, epilogue, warns):
    audit = on_blackwell("mxfp8")
    dgrad = row(audit, QKV, "dgrad")
    dgrad.kernel, dgrad.gemm_us = CUDNN.format(epilogue), 2 * dgrad.gemm_us

    findings = report_on(audit, tmp_path).findings("dgrad-slowdown")

    assert any(QKV in finding["modules"] for finding in findings) == warns


def test_block_scaling_on_mxfp8_kernels_is_still_fp8():
    result = fp4audit("report", "--format", "json", "--expect", "fp8", RUNS / "block.tar.xz")

    rows = [gemm for gemm in result.json["gemms"] if ".mlp." in gemm["module"]]
    assert result.code == 0
    assert {(g["executed"], "vec32UE8M0" in g["kernel"]) for g in rows} == {("fp8", True)}


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("no_hadamard", [["wgrad"]]),
        ("custom", [["dgrad", "wgrad"], ["fprop", "dgrad"]]),
    ],
)
def test_a_missing_part_of_the_recipe_names_the_passes_that_need_it(name, passes):
    findings = replayed(name).findings("nvfp4-recipe")

    assert sorted(finding["passes"] for finding in findings) == passes
    assert {"qfactory" in (finding["cause"] or "") for finding in findings} == {name == "custom"}


@pytest.mark.parametrize("name", ["custom", "torchao_nvfp4"])
def test_no_recipe_vouches_for_casts_that_follow_none(tmp_path, name):
    audit = audit_of(name, tmp_path)
    audit.recipes, audit.numerics = audit_of("torchao_nvfp4", tmp_path).recipes, []
    for gemm in audit.gemms:
        gemm.lacks = None
    for layer in audit.layers:
        layer.converted = None

    result = report_on(audit, tmp_path, "--config", HERE / "recipe.toml")

    assert (result.code, "not seen in this audit: the Hadamard" in result.gaps) == (3, True)


@pytest.mark.parametrize("flag", [False, True])
def test_a_recipe_is_described_by_the_fields_that_count(flag):
    fields = SimpleNamespace(
        random_hadamard_transform=flag, stochastic_rounding=True, fp4_2d_quantization=True
    )
    names = ("fp4_quant_fwd_inp", "fp4_quant_fwd_weight", "fp4_quant_bwd_grad")
    recipe = type("NVFP4BlockScaling", (), {"disable_rht": flag, **dict.fromkeys(names, fields)})

    assert describe_recipe(recipe()).options["disable_rht"] is not flag


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "torchao_nvfp4", "torchao_mxfp8"])
def test_the_numbers_of_healthy_layers_are_their_recipes(name):
    rows = replayed(name).json["numerics"]

    assert len(rows) >= 6
    for each in rows:
        # The fused MLP is seen only at its edges, where the casts of its two or three GEMMs add up.
        most = 1.9 if ".fused_" in each["module"] else 1.1
        assert 0.9 < each["error"] / each["recipe_error"] < most, each


@pytest.mark.parametrize(
    ("name", "passes", "cause"),
    [
        ("wrong_wgrad", ["wgrad"], "suspect a cast or GEMM kernel"),
        ("custom", ["dgrad"], "Hadamard"),
    ],
)
def test_a_wrong_result_names_its_pass_and_cause(name, passes, cause):
    (finding,) = replayed(name).findings("wrong-result")

    assert (finding["passes"], cause in finding["cause"]) == (passes, True)
