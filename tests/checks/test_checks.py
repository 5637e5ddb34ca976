"""Each rule at its edges. The audits are constructed: real recordings with a few values changed."""

from dataclasses import replace

import pytest
from constructed import QKV, lose_kernel, lose_rank, on_blackwell, row
from support import ROOT, fp4audit, recording, report_on

from fp4audit.attribution.unrecognised import unrecognised_kernels
from fp4audit.audit import store
from fp4audit.audit.model import Audit, Gap, Gemm, Layer, Note, Request, Run, UnusedWeight
from fp4audit.checks import RULES
from fp4audit.policy.exemptions import HEAD, ROUTER, SMALL, exemption
from fp4audit.policy.intent import Intent
from fp4audit.policy.settings import Settings


def test_healthy_nvfp4_passes(tmp_path):
    result = report_on(on_blackwell("nvfp4"), tmp_path, "--expect", "nvfp4")

    assert result.code == 0
    assert {finding["severity"] for finding in result.json["findings"]} == {"note"}
    assert "CONSTRUCTED" in fp4audit("report", tmp_path / "constructed.fp4audit").text


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", "bf16"])
def test_nvfp4_twin_fails_on_just_that_layer(tmp_path, precision):
    result = report_on(on_blackwell("nvfp4", **{QKV: precision}), tmp_path, "--expect", "nvfp4")

    (finding,) = result.findings("precision-fallback")
    assert result.code == 1
    assert finding["modules"] == [QKV]
    assert f"ran in {precision.upper()}, but NVFP4" in finding["message"]


@pytest.mark.parametrize(
    ("ran", "expected", "code"),
    [
        ("mxfp8", "fp8", 0),
        ("mxfp8", "mxfp8", 0),
        ("fp8", "mxfp8", 1),
        ("mxfp8", "nvfp4", 1),
        ("nvfp4", "mxfp8", 1),
    ],
)
def test_what_meets_a_request(tmp_path, ran, expected, code):
    assert report_on(on_blackwell(ran), tmp_path, "--expect", expected).code == code


def test_unfused_hadamard_names_the_padding(tmp_path):
    audit = on_blackwell("nvfp4")
    assert not report_on(audit, tmp_path).findings("unfused-quantization")
    gemm = row(audit, QKV, "fprop")
    gemm.m, gemm.slow_cast = (
        8160,
        "void transformer_engine::HadamardTransformKernel<__nv_bfloat16, 16>()",
    )

    (finding,) = report_on(audit, tmp_path).findings("unfused-quantization")

    assert finding["modules"] == [QKV]
    assert finding["fix"] == "pad tokens from 8160 to 8192 (a multiple of 64)"


@pytest.mark.parametrize(
    ("groups", "fix"),
    [(8, "each expert's tokens to a multiple of 128"), (1, "NVTE_NVFP4_DISABLE_RHT_CAST_FUSION")],
)
def test_unfused_hadamard_of_an_aligned_layer(tmp_path, groups, fix):
    audit = on_blackwell("nvfp4")
    gemm = row(audit, QKV, "fprop")
    gemm.groups, gemm.slow_cast = groups, "HadamardTransformKernel<__nv_bfloat16, 16>()"

    (finding,) = report_on(audit, tmp_path).findings("unfused-quantization")

    assert fix in finding["fix"]


@pytest.mark.parametrize(
    ("fprop_us", "dgrad_us", "dgrad_casts_us", "spread_us", "blame"),
    [
        (600, 798, 100, 10, "kernel is to blame"),
        (600, 620, 560, 10, "casts are to blame"),
        (600, 720, 100, 10, None),
        (600, 798, 100, 150, None),
        (6, 10, 100, 0, None),
    ],
    ids=["1.33", "casts", "1.2", "noise", "microseconds"],
)
def test_dgrad_slowdown(tmp_path, fprop_us, dgrad_us, dgrad_casts_us, spread_us, blame):
    audit = recording("clean_current")
    fprop, dgrad = row(audit, QKV, "fprop"), row(audit, QKV, "dgrad")
    fprop.gemm_us, fprop.quantize_us, fprop.spread_us = fprop_us, 100, spread_us
    dgrad.gemm_us, dgrad.quantize_us, dgrad.spread_us = dgrad_us, dgrad_casts_us, spread_us

    findings = report_on(audit, tmp_path).findings("dgrad-slowdown")

    assert [(f["modules"], blame in f["cause"]) for f in findings] == (
        [([QKV], True)] if blame else []
    )
    for finding in findings:
        assert "Fprop 8192x4096x12288" in finding["evidence"][1]
        assert dgrad.kernel in finding["evidence"][2]


@pytest.mark.parametrize("basis", ["measured", "estimated"])
def test_net_speedup_says_how_it_is_known(tmp_path, basis):
    audit = recording("small_gemms")
    for gemm in audit.gemms:
        gemm.bf16_us = gemm.bf16_us if basis == "measured" else None

    (finding,) = report_on(audit, tmp_path).findings("quantization-dominated")

    assert all(line.endswith(f"({basis})") for line in finding["evidence"])


def test_timings_that_spread_as_on_a_shared_gpu_raise_no_alarm(tmp_path):
    audit = recording("slow_dgrad")
    for gemm in audit.gemms:
        gemm.spread_us = gemm.gemm_us / 5

    result = report_on(audit, tmp_path, "--fail-on", "warning")

    assert result.code == 0
    assert "unshared GPU" in result.json["unjudged"]["dgrad-slowdown"]


def contradict_operands(audit):
    row(audit, QKV, "wgrad").dispatched = "bf16"


def lose_steps(audit):
    audit.ranks[0].steps = 0


def lose_gemms(audit):
    audit.gemms.clear()


def add_stray_gemms(audit):
    audit.gemms.append(Gemm(0, None, "unknown", "bf16", 5, kernel="custom_gemm", gemm_us=6000.0))


@pytest.mark.parametrize(
    ("damage", "gap"),
    [
        (lose_kernel, f"is unknown: {QKV}"),
        (contradict_operands, "was given BF16 operands, but its kernel reads as FP8"),
        (lose_rank, "1 rank of 2 did not report"),
        (lose_steps, "after warm-up"),
        (lose_gemms, "No GEMM"),
        (add_stray_gemms, "cannot be told from a fallback"),
    ],
)
def test_missing_evidence_is_never_a_pass(tmp_path, damage, gap):
    audit = recording("clean_current")
    damage(audit)

    result = report_on(audit, tmp_path)

    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert gap in result.gaps


@pytest.mark.parametrize(
    ("requests", "requested"),
    [
        ([("nvfp4", "unused-recipe"), ("fp8", "default-recipe")], "nvfp4"),
        ([("nvfp4", "unused-recipe"), ("fp8", "unused-recipe"), ("fp8", "recipe")], "fp8"),
        ([("mxfp8", "recipe"), ("fp8", "default-recipe")], "mxfp8"),
        ([("fp8", "recipe"), ("nvfp4", "framework")], "nvfp4"),
        ([], "fp8"),
    ],
    ids=["lost recipe", "menu of recipes", "nested default", "framework", "what ran"],
)
def test_default_request(tmp_path, requests, requested):
    audit = recording("clean_current")
    audit.requests = [Request(precision, origin, "a test") for precision, origin in requests]

    assert report_on(audit, tmp_path).json["requested"] == requested


def test_pipeline_stages_are_no_mismatch(tmp_path):
    audit = recording("megatron_bf16_ends")
    audit.run.world_size = 2
    audit.ranks.append(replace(audit.ranks[0], rank=1))
    for each in (*audit.gemms, *audit.layers):
        each.rank = int(not each.module.startswith(("decoder.layers.0", "decoder.layers.1")))

    result = report_on(audit, tmp_path)

    assert result.code == 0
    assert {gemm["rank"] for gemm in result.json["gemms"]} == {0, 1}


@pytest.mark.parametrize(
    ("module", "features", "facts", "is_last", "reason"),
    [
        ("proj_out", (4096, 32000), {"maps_to_vocabulary": True}, True, HEAD),
        ("layers.0.up", (4096, 32000), {"maps_to_vocabulary": True}, False, None),
        ("output_layer", (4096, 4000), {}, False, HEAD),
        ("output", (4096, 128256), {}, True, HEAD),
        ("fc", (2048, 1000), {}, True, HEAD),
        ("layers.3.attention.output", (4096, 4096), {}, True, None),
        ("layers.3.head", (4096, 4096), {}, False, None),
        ("3", (4096, 4096), {}, True, None),
        ("layers.0.mlp.gate", (7168, 256), {}, False, ROUTER),
        ("layers.0.moe.choose", (4096, 64), {"maps_to_experts": True}, False, ROUTER),
        ("layers.0.mlp.gate", (4096, 14336), {}, False, None),
        ("layers.0.lora_a", (4096, 8), {}, False, SMALL),
        ("layers.0.down", (16384, 128), {}, False, None),
        ("layers.0.up", (4096, 10920), {}, False, None),
    ],
)
def test_exemptions(module, features, facts, is_last, reason):
    assert exemption(Layer(0, module, "linear", "nn.Linear", *features, **facts), is_last) == reason


@pytest.mark.parametrize(
    ("order", "head"),
    [
        ("layers.0.up layers.1.up proj", "proj"),
        ("layers.0.up layers.1.up", None),  # a pipeline's first stage
        ("proj layers.0.up layers.0.down", None),
        ("layers.0.experts.0 proj layers.0.experts.1", "proj"),  # an expert that first ran late
        ("layers.0.up proj layers.1.up", "proj"),
        ("layers.0.head layers.1.head", None),
        ("1.up 2.up 3.proj", "3.proj"),
        ("1.up 2.up 3.dense 3.lm_head", "3.lm_head"),
    ],
)
def test_no_layer_in_a_block_is_the_head_though_as_wide_as_the_vocabulary(order, head):
    audit = Audit(Run("probe"))
    for module in order.split():
        audit.layers.append(Layer(0, module, "linear", None, 1024, 4096, maps_to_vocabulary=True))
        audit.gemms.append(Gemm(0, module, "fprop", "bf16", 1, 2048, 1024, 4096))

    intent = Intent(audit, Settings(expect="fp8"))

    fallbacks = {gemm.module for gemm in intent.departures.fallbacks}
    assert fallbacks == set(order.split()) - {head}
    assert {gemm.module for gemm in audit.gemms if intent.is_head(gemm)} == {head} - {None}


@pytest.mark.parametrize(
    ("tail", "fallbacks"),
    [
        ("a.b:256:256 a.c:256:4096", ""),
        ("cls.transform.dense:256:128 cls.decoder:128:4096", ""),
        ("lm_head.dense:256:256 output_layer:256:4096", ""),
        ("vocab_transform:256:256 vocab_projector:256:4096", ""),
        ("final_proj:256:256 lm_head:256:4096", "final_proj"),
        ("out_proj:256:256 out:256:4096", "out_proj"),
        ("trunk.project_out:256:128 lm_head:128:4096", "trunk.project_out"),
        ("net.mix:256:256 net.proj:256:256 net.out:256:4096", "net.mix net.proj"),
        ("final.up:256:1024 final.down:1024:256 out:256:4096", "final.up final.down"),
        ("aside:256:512 out:256:4096", "aside"),
        ("layers.1.proj:256:256 out:256:4096", "layers.1.proj"),
        ("proj:256:256 pool:256:512", "proj pool"),
    ],
)
def test_only_a_layer_that_leads_from_the_blocks_into_the_head_is_part_of_it(tail, fallbacks):
    audit = Audit(Run("probe"))
    for described in f"layers.0.down:1024:256 layers.1.down:1024:256 {tail}".split():
        module, k, n = (int(each) if each.isdigit() else each for each in described.split(":"))
        audit.layers.append(Layer(0, module, "linear", None, k, n, maps_to_vocabulary=n == 4096))
        executed = "bf16" if described in tail else "fp8"
        audit.gemms.append(Gemm(0, module, "fprop", executed, 1, 2048, k, n))

    departures = Intent(audit, Settings(expect="fp8")).departures

    assert [gemm.module for gemm in departures.fallbacks] == fallbacks.split()


def test_a_real_head_of_two_layers_passes_with_a_note():
    audit = ROOT / "tests" / "data" / "frameworks" / "codonfm.fp4audit.xz"

    result = fp4audit("report", "--format", "json", audit)

    notes = result.findings("high-precision-by-design")
    assert (result.code, any("lm_head.dense" in note["modules"] for note in notes)) == (0, True)


def test_a_recorded_mlp_as_wide_as_the_vocabulary_is_no_head():
    audit = recording("torchao_filtered")

    intent = Intent(audit, Settings())

    assert sum(layer.maps_to_vocabulary for layer in audit.layers) == 5
    assert {gemm.module for gemm in audit.gemms if intent.is_head(gemm)} == {"lm_head"}


@pytest.mark.parametrize(
    ("unseen", "scale", "remark"),
    [(["layers.0.1"], 1, Gap), ([], 1, Note), (["layers.0.1"], 0.1, Note), ([], 10, Gap)],
)
def test_unknown_kernels_are_suspect_sooner_beside_an_unused_weight(unseen, scale, remark):
    audit = recording("custom_kernel")
    next(kernel for kernel in audit.kernels if kernel.name == "tiles").total_us *= scale

    audit.unused_weights = [UnusedWeight(0, module) for module in unseen]

    assert [type(each) for each in unrecognised_kernels(audit)] == [remark]


def test_rules_are_listed_and_explained():
    listing = fp4audit("rules").stdout

    assert all(f"{rule.RULE} (" in listing for rule in RULES)
    assert "Each cast is counted once" in fp4audit("rules", "quantization-dominated").stdout
    assert "'dgrad-slowdown'" in fp4audit("rules", "dgrad-slow").stderr


def test_audit_file_holds_everything(tmp_path):
    audit = recording("two_ranks")
    store.save(audit, tmp_path / "copy.fp4audit")

    assert store.load(tmp_path / "copy.fp4audit") == audit


@pytest.mark.parametrize(("window", "words"), [(None, "step 12 on"), (3, "step 12 at the latest")])
def test_a_change_found_after_the_timed_steps_may_have_begun_in_them(tmp_path, window, words):
    audit = recording("outside_autocast")
    for gemm in (gemm for gemm in audit.gemms if gemm.executed == "bf16"):
        gemm.since_step, gemm.untraced, gemm.window = 12, True, window

    (finding,) = report_on(audit, tmp_path).findings("precision-fallback")

    assert words in finding["message"]


@pytest.mark.parametrize(("name", "step"), [("backs_off", 10), ("outside_autocast", None)])
def test_a_fallback_that_began_late_has_its_step(tmp_path, name, step):
    (finding,) = report_on(name, tmp_path).findings("precision-fallback")

    assert finding["step"] == step
