"""Waivers, the precision map and presets. A recording that a test changes is constructed."""

import pytest
from constructed import QKV, lose_kernel, lose_rank, on_blackwell, row
from support import recording, report_on

from fp4audit.audit.model import Gemm, Layer, Recipe

PARTS = ("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization")


@pytest.fixture
def judge(tmp_path):
    """Reports on a recording's name or a changed audit, beside an fp4audit.toml."""

    def run(audit, settings, *options):
        (tmp_path / "fp4audit.toml").write_text(settings)
        return report_on(audit, tmp_path, *options)

    return run


def allow(modules, more=""):
    return f'[[allow]]\nmodules = "{modules}"\nreason = "it is meant"\n{more}\n'


def entry(modules, precision, more=""):
    return f'[[precision]]\nmodules = "{modules}"\nexpect = "{precision}"\n{more}\n'


def run_as(audit, prefix, precision):
    for gemm in audit.gemms:
        if gemm.module.startswith(prefix):
            gemm.executed = gemm.dispatched = precision
    return audit


def graded(result, rule):
    return [(finding["severity"], len(finding["modules"])) for finding in result.findings(rule)]


def test_a_waiver_leaves_a_note_with_its_count_and_reason(judge):
    result = judge("outside_autocast", allow("layers.3.*"))

    (note,) = result.findings("precision-fallback")
    assert (result.code, note["severity"]) == (0, "note")
    assert note["message"] == "4 layers waived (it is meant)"
    assert "waived by [[allow]] 1 of fp4audit.toml" in note["evidence"]


@pytest.mark.parametrize(
    ("name", "waiver", "passes", "layers"),
    [
        ("outside_autocast", allow("layers.3.*.fc1"), ["fprop", "dgrad", "wgrad"], 3),
        ("bf16_backward", allow("*", 'passes = "wgrad"'), ["dgrad"], 4),
        ("bf16_backward", allow("*", 'rule = "dead-gradients"'), ["dgrad", "wgrad"], 4),
    ],
    ids=["other layers", "other passes", "another rule"],
)
def test_what_a_waiver_does_not_name_still_fails(judge, name, waiver, passes, layers):
    result = judge(name, waiver)

    error = result.findings("precision-fallback")[0]
    assert (result.code, error["passes"], len(error["modules"])) == (1, passes, layers)
    assert error["message"].startswith(f"{layers} linear layers")


@pytest.mark.parametrize("name", ["unconverted_mlp", "bf16_backward", "with_hugging_face"])
def test_the_entry_in_a_fix_covers_that_finding_and_no_other_layer(judge, name):
    (finding,) = judge(name, "").findings("precision-fallback")
    entry = finding["fix"].partition("\n")[2]

    assert (entry.split()[0], judge(name, entry).code) == ("[[precision]]", 0)
    opposite = judge(run_as(recording(name), "", "fp8"), entry).findings("unexpected-quantization")
    assert [(f["modules"], f["passes"]) for f in opposite] == [
        (finding["modules"], finding["passes"])
    ]


def test_layers_that_ranks_ran_differently_are_offered_a_waiver(judge):
    (finding,) = judge("two_ranks", "").findings("precision-fallback")
    waiver = finding["fix"].partition("\n")[2]

    assert judge("two_ranks", waiver).code == 2
    (note,) = judge("two_ranks", waiver.replace('""', '"meant"')).findings("precision-fallback")
    assert (note["severity"], note["modules"]) == ("note", finding["modules"])


def test_part_of_another_rules_finding_can_be_waived(judge):
    result = judge("accumulation", allow("fc1", 'rule = "repeated-weight-cast"'))

    warning, note = result.findings("repeated-weight-cast")
    assert (warning["modules"], note["modules"]) == (["fc2"], ["fc1"])
    assert warning["message"].endswith("(1 waived)")


def test_a_finding_of_no_layer_is_waived_only_by_its_rule(judge):
    assert graded(judge("small_gemms", allow("*")), "host-bound") == [("warning", 0)]
    waived = judge("small_gemms", allow("*", 'rule = "host-bound"'))
    assert graded(waived, "host-bound") == [("note", 0)]


@pytest.mark.parametrize("damage", [lose_kernel, lose_rank])
def test_a_waiver_hides_no_missing_evidence(judge, damage):
    audit = recording("outside_autocast")
    damage(audit)

    result = judge(audit, allow("*") + allow("layers.9.*"))

    assert result.code == 3


def test_gemms_of_no_layer_cannot_be_waived(judge):
    audit = recording("clean_current")
    audit.gemms.append(Gemm(0, None, "unknown", "bf16", 5, kernel="custom_gemm", gemm_us=60000.0))

    assert judge(audit, allow("*", 'rule = "precision-fallback"')).code == 1


@pytest.mark.parametrize(
    ("name", "expected", "settings"),
    [
        ("bf16_fp8_expected", "fp8", allow("*")),
        ("bf16_fp8_expected", "fp8", entry("*", "bf16")),
        ("bf16_fp8_expected", "fp8", '[rules.precision-fallback]\nseverity = "warning"'),
        ("clean_current", "nvfp4", entry("layers.*", "fp8")),
    ],
)
def test_no_settings_pass_a_request_that_nothing_met(judge, name, expected, settings):
    result = judge(name, settings, "--expect", expected)

    assert result.code == 3
    assert f"No GEMM is known to have run in {expected.upper()}" in result.gaps


@pytest.mark.parametrize("executed", ["unknown", "fp6"])
def test_a_layer_that_must_stay_high_must_be_seen_to(judge, executed):
    audit = recording("clean_current")
    row(audit, "lm_head", "fprop").executed = executed

    assert judge(audit, entry("lm_head", "bf16")).code == 3


@pytest.mark.parametrize(
    ("settings", "rule", "code", "says"),
    [
        (allow("layers.3.*"), "unused-waiver", 0, '"layers.3.*" silences nothing'),
        (allow("layers.9.*"), "unused-waiver", 0, '"layers.9.*" matches no layer'),
        (allow("layers.3"), "unused-waiver", 0, 'write "layers.3.*"'),
        (entry("lm_heed", "bf16"), "unmatched-pattern", 1, 'the nearest layer is "lm_head"'),
        (entry("lm_head", "bf16", 'passes = "recompute"'), "unmatched-pattern", 1, "in Recompute"),
    ],
)
def test_what_matches_nothing_is_reported(judge, settings, rule, code, says):
    result = judge("clean_current", settings)

    (finding,) = result.findings(rule)
    assert result.code == code
    assert says in f"{finding['message']} {finding['fix']}"


@pytest.mark.parametrize(
    "rule",
    [
        *("slow-rank", "host-bound", "dgrad-slowdown", "quantization-dominated"),
        *("unfused-quantization", "high-precision-communication"),
        *("slower", "diverged", "no-memory-saving"),
    ],
)
def test_a_waiver_for_timings_or_for_compare_is_never_unused(judge, rule):
    result = judge("clean_current", allow("*", f'rule = "{rule}"'))

    assert (result.code, result.findings("unused-waiver")) == (0, [])


@pytest.mark.parametrize("name", ["BackwardHead", "Forward"])
@pytest.mark.parametrize("pass_", ["unknown", "dgrad"])
def test_the_last_layer_is_told_by_its_passes_whatever_its_name(judge, name, pass_):
    """After it comes a small GEMM that only a backward pass ran."""
    audit = recording("clean_current")
    for each in (*audit.gemms, *audit.layers):
        each.module = each.module.replace("lm_head", name)
    audit.layers.append(Layer(0, "node", "linear", in_features=7, out_features=7))
    audit.gemms.append(Gemm(0, "node", pass_, "bf16", 1, 7, 7, 7))

    result = judge(audit, "")

    assert (result.code, result.findings("precision-fallback")) == (0, [])


def test_one_node_does_not_miss_the_layers_of_another(judge):
    audit = recording("clean_current")
    lose_rank(audit)

    assert judge(audit, entry("layers.9.*", "bf16")).code == 3


def test_the_map_holds_a_layer_high(judge):
    settings = entry("layers.*", "fp8") + entry("layers.3.*", "bf16")

    assert judge("outside_autocast", settings).code == 0
    result = judge("clean_current", settings)
    (finding,) = result.findings("unexpected-quantization")
    assert (result.code, finding["message"]) == (1, "4 layers ran in FP8, but BF16 was requested")
    assert "Float8CurrentScaling was in force" in finding["cause"]
    assert "requested by [[precision]] 2 of fp4audit.toml" in finding["evidence"]


def test_the_map_goes_by_pass(judge):
    assert judge("bf16_backward", entry("*", "bf16", 'passes = ["dgrad", "wgrad"]')).code == 0
    assert judge("bf16_backward", entry("*", "bf16", 'passes = ["dgrad"]')).code == 1


@pytest.mark.parametrize(
    ("name", "modules", "code"),
    [
        ("moe", "*", 0),
        ("moe", "layers.0.router", 1),
        ("megatron_bf16_ends", "*", 0),
        ("megatron_bf16_ends", "decoder.layers.0.mlp.linear_fc1", 1),
    ],
)
def test_only_its_name_asks_low_precision_of_a_layer_high_by_design(judge, name, modules, code):
    assert judge(name, entry(modules, "fp8")).code == code


def test_a_layer_that_the_framework_keeps_high_may_not_run_low(judge):
    result = judge(run_as(recording("megatron_bf16_ends"), "decoder.layers.0.", "fp8"), "")

    assert (result.code, graded(result, "unexpected-quantization")) == (1, [("error", 4)])
    assert not [note for note in result.findings("high-precision-by-design") if "FP8" in str(note)]


def test_severities_thresholds_and_flags(judge):
    raised = '[rules.repeated-weight-cast]\nseverity = "error"\n'

    assert judge("accumulation", raised).code == 1
    assert judge("accumulation", raised + "max_casts_per_step = 4").code == 0
    assert judge("accumulation", 'fail_on = "warning"').code == 1
    assert judge("accumulation", 'fail_on = "warning"', "--fail-on", "error").code == 0
    assert judge("clean_current", 'expect = "nvfp4"').json["requested_by"] == "fp4audit.toml"
    assert judge("clean_current", 'expect = "nvfp4"', "--expect", "fp8").code == 0


def test_strict(judge):
    quantized_head = run_as(recording("clean_current"), "lm_head", "fp8")

    assert judge("clean_current", 'preset = "strict"').code == 0
    assert judge("accumulation", 'preset = "strict"').code == 1
    assert judge("accumulation", 'preset = "strict"', "--preset", "default").code == 0
    assert judge(quantized_head, "").code == 0
    assert judge(quantized_head, "", "--preset", "strict").code == 1


def pretraining(tail="bf16", **options):
    audit = run_as(on_blackwell("nvfp4"), "layers.3.", tail)
    audit.recipes = [Recipe("NVFP4BlockScaling", "nvfp4", None, dict.fromkeys(PARTS, False))]
    audit.recipes[0].options |= options
    return audit


@pytest.mark.parametrize(
    ("tail", "errors"),
    [("bf16", []), ("mxfp8", []), ("fp8", ["precision-fallback"]), ("nvfp4", ["nvfp4-recipe"])],
)
def test_nvfp4_pretraining_has_a_tail(judge, tail, errors):
    result = judge(pretraining(tail), 'preset = "nvfp4-pretraining"')

    assert [f["rule"] for f in result.json["findings"] if f["severity"] == "error"] == errors
    assert result.code == len(errors)


def test_nvfp4_pretraining_allows_no_more_than_the_tail(judge):
    result = judge(run_as(pretraining(), QKV, "bf16"), 'preset = "nvfp4-pretraining"')

    assert [finding["modules"] for finding in result.findings("precision-fallback")] == [[QKV]]


@pytest.mark.parametrize("part", PARTS)
def test_nvfp4_pretraining_needs_each_part_of_the_recipe(judge, part):
    audit = pretraining(**{part: True})
    audit.run.settings[variable := f"NVTE_NVFP4_{part.upper()}"] = "1"

    result = judge(audit, 'preset = "nvfp4-pretraining"')

    assert (result.code, result.findings("nvfp4-recipe")[0]["fix"]) == (1, f"unset {variable}")
    assert judge(pretraining(**{part: None}), 'preset = "nvfp4-pretraining"').code == 3
