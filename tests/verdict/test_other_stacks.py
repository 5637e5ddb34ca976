"""Real runs on Hopper: BioNeMo, the Trainer, DeepSpeed, TRL, NeMo Automodel and nanochat."""

import pytest
from support import ROOT, fp4audit, recording, report_on, saved

from fp4audit.audit.model import Option, Request
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job
from fp4audit.readers.te_log import pick_lines


def run_of(name):
    return ROOT / "tests" / "data" / "frameworks" / f"{name}.fp4audit.xz"


def audit_of(name):
    return load_job([run_of(name)], Classifier())


def report(name, *options, cwd=None):
    return fp4audit("report", "--format", "json", *options, run_of(name), cwd=cwd)


def test_blocks_left_high_are_offered_hydras_list_and_an_entry_that_can_be_pasted(tmp_path):
    text = fp4audit("report", run_of("codonfm_by_layer"), env={"COLUMNS": "80"}).stdout
    (finding,) = report("codonfm_by_layer").findings("precision-fallback")

    start = text.index("[[precision]]")
    (tmp_path / "fp4audit.toml").write_text("\n".join(text[start:].splitlines()[:3]))

    assert "`fp8_layers`" in finding["fix"]
    assert report("codonfm_by_layer", cwd=tmp_path).code == 0


@pytest.mark.parametrize(
    ("name", "kept", "dropped"),
    [
        ("codonfm_by_layer", "fp8_config.fp8_format=E4M3 'fp8_layers=[2,3,4,5]'", "data_path"),
        ("trainer_deepspeed", "--config_file zero2.yaml train_hf.py --bf16", "process_port"),
    ],
)
def test_the_heading_keeps_what_bears_on_precision(name, kept, dropped):
    heading = fp4audit("report", run_of(name)).text.partition(" | ")[0]

    assert (kept in heading, dropped in heading) == (True, False)


def test_fp32_activations_are_the_cause_of_unfused_attention_only_where_they_ran(tmp_path):
    audit = audit_of("codonfm")
    (in_fp32,) = report("codonfm").findings("attention-fallback")
    for gemm in (gemm for gemm in audit.gemms if gemm.executed == "fp32"):
        gemm.executed = gemm.dispatched = "bf16"

    (in_bf16,) = report_on(audit, tmp_path).findings("attention-fallback")

    assert "FP32" in in_fp32["cause"] and "use_fp32_master_weights=true" in in_fp32["fix"]
    assert "FP32" not in in_bf16["cause"]


def test_a_recipe_that_accelerate_dropped_fails_and_is_not_pinned():
    result = report("trainer_deepspeed")

    (finding,) = result.findings("recipe-mismatch")
    assert (result.code, finding["message"]) == (1, "the recipe's fp8_format is HYBRID, not E4M3")
    assert "HYBRID" not in fp4audit("init", "-o", "-", run_of("trainer_deepspeed")).stdout


@pytest.mark.parametrize(("history", "findings"), [("32", 0), ("16", 1)])
def test_accelerates_options_are_held_against_the_recipe(tmp_path, history, findings):
    audit = audit_of("trainer_moe")
    audit.options += [
        Option("recipe.fp8_format", "e4m3"),
        Option("recipe.amax_history_len", history),
    ]

    assert len(report_on(audit, tmp_path).findings("recipe-mismatch")) == findings


def test_a_scripts_own_recipe_overrules_the_launchers(tmp_path):
    audit = audit_of("trainer_deepspeed")
    audit.requests.append(Request("fp8", "framework", "accelerate's mixed_precision"))

    assert report_on(audit, tmp_path).findings("recipe-mismatch") == []


def test_the_trainers_user_is_not_advised_the_impossible():
    result = report("trainer_moe")

    (experts,), (casts,) = map(result.findings, ("precision-fallback", "repeated-weight-cast"))
    assert "accelerate has no setting" in experts["fix"]
    assert "gradient_accumulation_steps" in casts["fix"]


@pytest.mark.parametrize("name", ["automodel", "llama3", "trl"])
def test_a_healthy_program_passes_without_advice(name):
    result = report(name)

    assert (result.code, {each["severity"] for each in result.json["findings"]}) == (0, {"note"})


@pytest.mark.parametrize(
    ("name", "rule", "fix"),
    [
        ("trl_recipe_lost", "recipe-mismatch", "`--bf16 false`"),
        ("llama3_no_masters", "weights-not-updated", "use_quantized_model_init=false`"),
    ],
)
def test_a_programs_fault_is_mended_on_its_command_line(name, rule, fix):
    result = report(name)

    (error,) = (each for each in result.json["findings"] if each["severity"] == "error")
    assert (result.code, error["rule"]) == (1, rule) and fix in error["fix"]


def test_automodels_filter_is_given_as_its_override(tmp_path):
    audit = audit_of("automodel_filtered")
    # Constructed: the run was recorded before the probe read Automodel's settings.
    audit.options += [
        Option("automodel.fp8", "enabled"),
        Option("automodel.filter_fqns", "lm_head,gate"),
    ]

    (finding,) = report_on(audit, tmp_path).findings("precision-fallback")

    assert finding["modules"] == [f"model.layers.{n}.mlp.gate_proj" for n in range(3)]
    assert finding["fix"].startswith("""pass `'--fp8.filter_fqns=["lm_head"]'`""")


def test_compiled_layers_are_judged_together_and_their_casts_have_one_figure():
    text = fp4audit("report", run_of("nanochat")).text

    rules = [each["rule"] for each in report("nanochat").json["findings"] if each["fix"]]
    assert (rules, "vs BF16" in text) == (["host-bound"], False)
    assert "quantization 20.3 ms" in text and "20.3 ms of casts" in text


def test_compare_gives_no_compiled_layer_a_speedup():
    base = ROOT / "tests" / "data" / "numerics" / "nanochat_bf16.fp4audit.xz"

    result = fp4audit("compare", "--format", "json", base, run_of("nanochat")).json

    assert result["speedup"] and {each["speedup"] for each in result["layers"]} == {None}
    # These three have one shape and one input, whose cast only the first of them launches.
    alike = [x for x in result["layers"] if x["modules"][0].endswith(("c_q", "c_k", "c_v"))]
    times = [each["candidate_us"] for each in alike]
    assert times == pytest.approx([times[0]] * 3, rel=0.05)


def test_padding_that_the_model_has_zeroed_is_not_taken_for_flushed_data():
    result = report("esm2")

    assert (result.code, {each["severity"] for each in result.json["findings"]}) == (0, {"note"})
    assert "out-of-range" not in result.json["unjudged"]


def test_a_run_that_turned_nan_is_not_sent_to_a_later_step():
    run = ROOT / "tests" / "data" / "numerics" / "nanochat_wrong_scale.tar.xz"

    gaps = fp4audit("report", "--format", "json", run).gaps

    assert "the loss was NaN" in gaps and "--steps" not in gaps
    assert "`--warmup 2`" in str(fp4audit("report", "--format", "json", run).json["gaps"])


def test_no_pass_is_blamed_for_a_nan_that_it_inherits():
    run = ROOT / "tests" / "data" / "numerics" / "nanochat_wrong_scale.tar.xz"

    (finding,) = fp4audit("report", "--format", "json", run).findings("dead-gradients")

    assert finding["passes"] == [] and "inherit it from the loss" in finding["cause"]
    assert finding["fix"].startswith("check with `--warmup 2`")


@pytest.mark.parametrize(
    ("name", "errors"),
    [
        ("codonfm_planned", []),
        ("codonfm_not_enabled", ["precision-fallback"]),
        ("esm2_accelerate", []),
        ("trainer_zero2", ["recipe-mismatch"]),
        # Also without fp4audit, its transposed weights are wrong after the first update.
        ("te_quantized_init", ["wrong-result"]),
    ],
)
def test_each_stack_gets_its_verdict_from_its_own_settings(name, errors):
    result = report(name)

    assert [
        each["rule"] for each in result.json["findings"] if each["severity"] == "error"
    ] == errors
    assert (result.code, result.json["gaps"]) == (len(errors), [])


def test_a_step_under_zero_is_one_update_of_both_parameter_groups():
    audit = audit_of("trainer_zero2")

    assert {gemm.calls for gemm in audit.gemms if gemm.module == "lm_head"} == {10}
    assert all(step.loss for step in audit.steps)


def test_compiled_layers_that_gain_nothing_together_are_a_warning(tmp_path):
    audit = audit_of("nanochat")
    for gemm in audit.gemms:
        gemm.bf16_us = gemm.gemm_us and 1.2 * gemm.gemm_us

    (finding,) = report_on(audit, tmp_path).findings("quantization-dominated")

    assert (finding["severity"], len(finding["modules"])) == ("warning", 25)


def test_the_costliest_warning_comes_first_and_keeps_its_cause(tmp_path):
    audit = audit_of("nanochat")
    for gemm in audit.gemms:
        gemm.bf16_us = gemm.gemm_us and 1.2 * gemm.gemm_us
        if gemm.module == "lm_head":
            gemm.executed = gemm.dispatched = "mxfp4"
    idle_first = report_on(audit, tmp_path).json["findings"]
    text = fp4audit("report", "--expect", "fp8", saved(audit, tmp_path), env={"COLUMNS": "60"}).text
    for step in audit.steps:
        step.duration_us = 81_000
    (tmp_path / "fp4audit.toml").write_text("[rules.host-bound]\nmax_idle_share = 0.05")
    casts_first = report_on(audit, tmp_path).json["findings"]

    def order(findings):
        return [each["rule"] for each in findings if each["severity"] == "warning"]

    assert order(idle_first) == order(casts_first)[::-1] == ["host-bound", "quantization-dominated"]
    assert "shortened" in text and "cause the host launches kernels" in text


def test_an_audit_remembers_its_expect_until_another_is_given(tmp_path):
    audit = recording("bf16_nothing_requested")
    forgotten = report_on(audit, tmp_path).code
    audit.options.append(Option("fp4audit.expect", "bf16"))

    codes = [report_on(audit, tmp_path, *more).code for more in ((), ("--expect", "fp8"))]

    assert (forgotten, codes) == (3, [0, 1])


def test_a_progress_bar_and_the_time_are_no_part_of_a_quote():
    said = "[DotProductAttention][INFO] - Running with FusedAttention backend (sub-backend 1)"
    lines = [f"Training:   0%|  | 0/5 [00:00<?, ?it/s][2026-01-01 00:56:16,558]{said}", said]

    assert [(quote.text, quote.times) for quote in pick_lines(lines)] == [(said, 2)]
