"""Real runs of stock Megatron-LM and torchtitan on a GPU, replayed; and constructed variations."""

import functools
import re

import pytest
from constructed import QKV, on_blackwell, row
from support import ROOT, RUNS, fp4audit, recording, report_on

from fp4audit.audit import store
from fp4audit.audit.model import Gemm, Request
from fp4audit.kernels.classifier import Classifier

AUDITS = ROOT / "tests" / "data" / "frameworks"
BLOCK = ["attention.wq", "attention.wk", "attention.wv", "attention.wo"]
BLOCK += ["feed_forward.w1", "feed_forward.w2", "feed_forward.w3"]


def path(name):
    return next(RUNS.glob(f"{name}.tar.xz"), AUDITS / f"{name}.fp4audit.xz")


@functools.cache
def judged(name, *options):
    return fp4audit("report", "--format", "json", *options, path(name))


def audit_of(name, folder):
    fp4audit("report", "--save", folder / "run.fp4audit", path(name))
    return store.load(folder / "run.fp4audit")


def modules(result):
    return {gemm["module"] for gemm in result.json["gemms"]}


@pytest.mark.parametrize(
    "name",
    [
        *("megatron_graphs", "megatron_op_fuser", "megatron_moe", "megatron_tp2", "megatron_pp2"),
        *("titan_fp8", "titan_compiled", "titan_gw_hp", "torch_pipeline"),
    ],
)
def test_a_healthy_run_raises_no_alarm(name):
    result = judged(name)

    assert result.code == 0, result.gaps
    # te.ops does cast in each microbatch, and uncompiled torchao is slow indeed.
    slow = {
        "megatron_op_fuser": {"repeated-weight-cast"},
        "titan_fp8": {"host-bound", "quantization-dominated", "dgrad-slowdown"},
    }
    alarms = {each["rule"] for each in result.json["findings"] if each["severity"] != "note"}
    assert alarms == slow.get(name, set())


@pytest.mark.parametrize(
    ("name", "code", "rule", "layers", "fix"),
    [
        ("megatron_no_format", 1, "precision-fallback", 16, "pass `--fp8-format hybrid`"),
        ("megatron_stage_loses_recipe", 1, "precision-fallback", 4, "each stage's Transformer"),
        ("megatron_local_impl", 1, "precision-fallback", 16, "`--transformer-impl transformer_e"),
        ("megatron_no_fp8_wgrad", 1, "unexpected-quantization", 8, "drop `--no-fp8-wgrad`"),
        ("megatron_per_module", 0, "ignored-setting", 0, '"*.self_attention.linear_proj"'),
        ("titan_auto_filter", 1, "precision-fallback", 42, "float8.filter_fqns output`"),
        ("titan_fsdp2", 1, "precision-fallback", 7, "float8.filter_fqns output`"),
        ("titan_op_sac", 1, "precision-fallback", 6, "float8.filter_fqns output`"),
    ],
)
def test_a_fault_gets_one_finding_in_the_frameworks_terms(name, code, rule, layers, fix):
    result = judged(name)

    (finding,) = [each for each in result.json["findings"] if each["severity"] != "note"]
    assert (result.code, finding["rule"], len(finding["modules"])) == (code, rule, layers)
    assert fix in finding["fix"]
    assert not re.search(r"te\.Linear|autocast", finding["fix"])


def test_compiled_and_eager_torchtitan_share_names_and_a_map(tmp_path):
    names = {"output", *(f"layers.{block}.{leaf}" for block in range(6) for leaf in BLOCK)}
    assert fp4audit("init", path("titan_fp8"), cwd=tmp_path).code == 0

    assert fp4audit("report", path("titan_compiled"), cwd=tmp_path).code == 0
    for name in ("titan_fp8", "titan_compiled", "titan_op_sac"):
        assert modules(judged(name)) == names


def test_recomputation_in_a_compiled_backward_keeps_its_layer():
    gemms = judged("titan_op_sac").json["gemms"]

    assert {gemm["calls"] for gemm in gemms} == {5}
    assert {gemm["pass"] for gemm in gemms} == {"fprop", "recompute", "dgrad", "wgrad"}
    assert {g["module"].split(".")[-1] for g in gemms if g["executed"] == "bf16"} == {
        "wv",
        "output",
    }


def test_fused_mlps_have_the_names_and_the_config_of_the_model(tmp_path):
    audit = audit_of("megatron_op_fuser", tmp_path)

    fused = {x.module: x.declared for x in audit.layers if x.type == "te.BasicLinear"}
    assert fused == {
        f"decoder.layers.{block}.mlp.linear_fc{number}": None if block == 1 else "bf16"
        for block in range(3)
        for number in "12"
    }


def test_a_delayed_wgrad_in_another_node_keeps_its_layer():
    gemms = recording("wgrad_in_another_node").gemms

    wgrads = {gemm.module: gemm.calls for gemm in gemms if gemm.pass_ == "wgrad"}
    layers = [f"layers.{block}.{leaf}" for block in "01" for leaf in ("first", "second")]
    assert wgrads == dict.fromkeys([*layers, "lm_head"], 5)


def test_start_up_and_capture_are_not_measured_and_each_step_has_a_loss(tmp_path):
    audit = audit_of("megatron_graphs", tmp_path)

    assert [step.step for step in audit.steps if step.phase == "measured"] == [5, 6, 7, 8, 9]
    assert {gemm.calls for gemm in audit.gemms} == {10}
    # Megatron's own log has 1.080336E+01 for its first iteration.
    assert audit.steps[0].loss == pytest.approx(10.80336, abs=1e-3)
    assert all(step.loss for step in audit.steps)


def test_ten_steps_give_every_verdict_but_on_numbers_and_the_true_peak():
    report = judged("titan_fp8").json

    assert report["unjudged"].keys() == {
        "wrong-result",
        "weights-not-updated",
        "wrong-gradient",
        "lossy-accumulation",
        "weights-disagree",
        "out-of-range",
        "fp32-activations",
    }
    # torchtitan resets the allocator's peak in each step; what is left at the end is 160 MiB.
    assert (
        2**30 < report["ranks"][0]["allocator_peak_bytes"] < report["ranks"][0]["nvml_peak_bytes"]
    )


def test_an_interrupted_pipeline_is_inconclusive():
    result = judged("megatron_pp2_interrupted")

    assert (result.code, "Interrupted" in result.gaps) == (3, True)
    assert "signatures" not in result.gaps


def test_gemms_whose_layers_were_lost_are_not_judged_by_share(tmp_path):
    audit = recording("megatron_bf16_ends")
    audit.layers = []
    for gemm in audit.gemms:
        gemm.module = None

    result = report_on(audit, tmp_path)

    assert (result.code, "layers of rank 0 were not recorded" in result.gaps) == (3, True)


@pytest.mark.parametrize(("stages", "mismatches"), [((0, 1), 0), ((None, None), 1)])
def test_stages_that_reuse_a_name_are_kept_apart(tmp_path, stages, mismatches):
    audit = audit_of("torch_pipeline", tmp_path)
    assert {(layer.rank, layer.stage) for layer in audit.layers} == {(0, 0), (1, 1)}
    for layer in audit.layers:
        layer.stage = stages[layer.rank]
    for gemm in audit.gemms:
        if (gemm.rank, gemm.module) == (1, "0"):
            gemm.executed = gemm.dispatched = "bf16"

    result = report_on(audit, tmp_path)

    assert result.findings("precision-fallback")[0]["ranks"] == [1]
    assert len(result.findings("rank-mismatch")) == mismatches


def test_a_shared_gpu_gives_no_times():
    text = fp4audit("report", path("megatron_tp2")).text
    compared = fp4audit("compare", path("megatron_tp2"), path("megatron_pp2"))

    assert "dgrad-slowdown" in judged("megatron_tp2").json["unjudged"]
    assert ("withheld" in text, "untraced" in text, "vs BF16" in text) == (True, False, False)
    assert (compared.code, "a step went" in compared.text) == (3, False)


def test_a_long_command_is_cut_to_what_matters(tmp_path):
    flags = " ".join(f"--size-{number} {number}" for number in range(40))
    for name, own in (("a", "--bf16"), ("b", "--fp8-format hybrid")):
        audit = recording("clean_current")
        audit.run.command = f"torchrun --nproc-per-node 8 pretrain_gpt.py {flags} {own} --lr 1"
        audit.run.constructed = "given another command"
        store.save(audit, tmp_path / name)

    report, compared = (
        fp4audit("report", tmp_path / "b"),
        fp4audit("compare", "a", "b", cwd=tmp_path),
    )

    assert "torchrun pretrain_gpt.py --fp8-format hybrid ... |" in report.text
    assert "recipe Float8CurrentScaling, fp8_format HYBRID" in report.text
    assert re.search(r"base ... --bf16 \|.* candidate ... --fp8-format hybrid \|", compared.text)


@pytest.mark.parametrize(
    ("name", "code"), [("megatron_wide_bf16", 0), ("megatron_no_format", 0), ("megatron_moe", 1)]
)
def test_a_baseline_passes_only_if_nothing_ran_low(name, code):
    assert judged(name, "--expect", "bf16").code == code


@pytest.mark.parametrize(
    ("pin", "code", "said"),
    [
        ('name = "DelayedScaling"\nfp8_format = "hybrid"\nmargin = 0', 0, ""),
        ('name = "Float8CurrentScaling"', 1, "`--fp8-recipe tensorwise`"),
        ("amax_history_len = 1024", 1, "`--fp8-amax-history-len 1024`"),
        ("margn = 0", 3, "margn, which this run did not record"),
        ("margin = [0]", 2, "margin must be"),
    ],
)
def test_the_policy_pins_a_recipe(tmp_path, pin, code, said):
    (tmp_path / "fp4audit.toml").write_text(f"[recipe]\n{pin}\n")

    result = fp4audit("report", "--format", "json", path("megatron_tp2"), cwd=tmp_path)

    assert (result.code, said in result.stdout) == (code, True)


def test_the_drafted_pin_holds_its_own_recipe_only(tmp_path):
    draft = fp4audit("init", "-o", "-", path("megatron_tp2")).stdout
    (pin,) = re.findall(r"^# (recipe = .*)", draft, re.M)
    (tmp_path / "fp4audit.toml").write_text(pin)

    assert fp4audit("report", path("megatron_tp2"), cwd=tmp_path).code == 0
    assert fp4audit("report", path("megatron_pp2"), cwd=tmp_path).code == 1


@pytest.mark.parametrize(
    ("recipe", "options", "code"),
    [("CustomRecipe", (), 0), ("CustomRecipe", ("--expect", "nvfp4"), 1), ("MXFP8", (), 1)],
)
def test_a_custom_recipe_may_mix_low_precisions(tmp_path, recipe, options, code):
    audit = on_blackwell("nvfp4", **{QKV: "mxfp8"})
    audit.requests = [Request("fp8", "framework", "Megatron's TransformerConfig")]
    for gemm in audit.gemms:
        gemm.recipe = recipe

    assert report_on(audit, tmp_path, *options).code == code


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_gemm_beside_communication_is_not_blamed(tmp_path, overlapped):
    audit = recording("clean_current")
    audit.format = None
    dgrad = row(audit, QKV, "dgrad")
    dgrad.gemm_us, dgrad.overlapped = 9 * dgrad.gemm_us, overlapped

    result = report_on(audit, tmp_path)

    assert bool(result.findings("dgrad-slowdown")) != overlapped
    text = fp4audit("report", tmp_path / "constructed.fp4audit").text
    assert ("Communication ran beside 1 layer" in text) == overlapped


def test_overlap_is_seen_in_a_trace_and_its_reduction_is_no_gemm():
    overlapped = {
        name: [g["overlapped"] for g in judged(name).json["gemms"]]
        for name in ("titan_fsdp2", "titan_fp8")
    }

    assert (any(overlapped["titan_fsdp2"]), any(overlapped["titan_fp8"])) == (True, False)
    assert (
        Classifier().classify("void reduce_bf16_cuda<32>(void *, void *)").role == "communication"
    )


def test_advice_leaves_out_what_the_job_has(tmp_path):
    audit = recording("small_gemms")
    assert "CUDA graphs" in report_on(audit, tmp_path).findings("host-bound")[0]["fix"]
    audit.gemms[0].captured = True

    assert "CUDA graphs" not in report_on(audit, tmp_path).findings("host-bound")[0]["fix"]
    assert "`--compile.enable`" in judged("titan_fp8").findings("quantization-dominated")[0]["fix"]


def test_te_ops_are_not_told_to_pass_is_first_microbatch(tmp_path):
    audit = recording("accumulation")
    for layer in audit.layers:
        layer.type = "te.BasicLinear"

    (finding,) = report_on(audit, tmp_path).findings("repeated-weight-cast")

    assert "quantized_model_init" in finding["fix"]


@pytest.mark.parametrize(
    ("kernel", "settings", "code"),
    [
        ("my_fp8_matmul", "", 3),
        ("my_fp8_matmul", 'precision = "fp8"', 0),
        ("void cutlass::device_kernel<dpsk::gemm::cuda::fp8_ptp128c::GemmKernel<2> >()", "", 0),
    ],
)
def test_a_kernels_own_name_earns_no_pass(tmp_path, kernel, settings, code):
    audit = recording("clean_current")
    audit.gemms.append(Gemm(0, None, "unknown", "fp8", 50, kernel=kernel, gemm_us=900.0))
    if settings:
        (tmp_path / "fp4audit.toml").write_text(f'[[kernel]]\nfunction = "^my_"\n{settings}\n')

    result = report_on(audit, tmp_path)

    assert (result.code, "own names" in result.gaps) == (code, bool(code))
