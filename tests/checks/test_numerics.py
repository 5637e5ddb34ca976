"""The rules on numbers, on real audits. tests/data/numerics/README.md describes the jobs."""

import json
import math
import re
from dataclasses import replace
from itertools import permutations

import pytest
from output_support import in_every_format
from support import ROOT, fp4audit, real, recording, report_on, saved

from fp4audit import report
from fp4audit.audit.model import JUST_RESUMED

DATA = ROOT / "tests" / "data" / "numerics"
RULES = {"wrong-result", "out-of-range", "weights-not-updated"}
STACK = [f"layers.{n}" for n in range(4)]


def path_of(name):
    return DATA / f"{name}.fp4audit.xz"


def audit(name):
    return report(path_of(name)).audit


def findings(result):
    return [finding for finding in result.json["findings"] if finding["rule"] in RULES]


@pytest.mark.parametrize(
    ("name", "rule", "passes", "cause", "fix"),
    [
        ("stale_weights", "wrong-result", "fprop dgrad", "not renewed", "is_first_microbatch=True"),
        ("stale_weight_cache", "wrong-result", "fprop dgrad", "not renewed", "set_is_first_micro"),
        ("clipped", "wrong-result", "fprop dgrad wgrad", "margin of -3.*clipped", "margin=0"),
        ("margin", "wrong-result", "fprop dgrad wgrad", "margin of 16.*flushed", "--fp8-margin 0"),
        ("stale_forward_scales", "wrong-result", "fprop dgrad", "forward scales from 1", "outside"),
        ("flushed_gradients_some", "wrong-result", "dgrad wgrad", "gradients' scales", "no_grad"),
        ("wrong_scales", "wrong-result", "wgrad", "casts and scales", "their order"),
        ("flushed_gradients", "out-of-range", "dgrad", "the gradient's scale", "Float8Block"),
        ("no_master_weights", "weights-not-updated", "", "no master copy", "master_weights=True"),
        ("orphaned_optimizer", "weights-not-updated", "", "no optimizer holds", "after the layers"),
    ],
)
def test_a_fault_has_its_cause_and_fix(name, rule, passes, cause, fix):
    result = fp4audit("report", "--format", "json", path_of(name))

    (finding,) = result.findings(rule)
    assert result.code == (rule != "out-of-range")
    assert set(finding["passes"]) >= set(passes.split())
    assert re.search(cause, finding["cause"]) and fix in finding["fix"]


@pytest.mark.parametrize(
    ("name", "cause"), [("flushed_gradients_some", "history were lost"), ("margin", "margin of 16")]
)
def test_just_after_a_resume_scales_of_1_are_put_down_to_that(name, cause, tmp_path):
    constructed = audit(name)
    constructed.options.append(JUST_RESUMED)

    (finding,) = report_on(constructed, tmp_path).findings("wrong-result")
    assert cause in finding["cause"]


@pytest.mark.parametrize(
    ("name", "modules", "passes"),
    [("wrong_scales", ["layers.2"], ["wgrad"]), ("stale_weights", STACK, ["fprop", "dgrad"])],
)
def test_only_the_faulty_layers_and_passes_are_named(name, modules, passes, tmp_path):
    (finding,) = findings(report_on(audit(name), tmp_path))

    assert (finding["modules"], finding["passes"]) == (modules, passes)


@pytest.mark.parametrize("name", ["healthy_delayed", "tp2", "warm_up", "titan_tensorwise"])
def test_a_healthy_run_is_judged_whole_and_stays_quiet(name):
    result = fp4audit("report", "--format", "json", path_of(name))

    assert (result.code, findings(result), RULES & result.json["unjudged"].keys()) == (0, [], set())
    assert all(0.005 < row["error"] < 1.1 * row["recipe_error"] for row in result.json["numerics"])
    assert len(result.json["numerics"]) == sum(
        g["executed"] == "fp8" and g["pass"] != "recompute" for g in result.json["gemms"]
    )


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
def test_every_kind_of_module_has_its_recipes_error(recipe):
    rows = recording(f"numerics_{recipe}").numerics

    assert (len(rows), {row.unjudged for row in rows}) == (38, {None})
    for row in rows:
        assert row.error == pytest.approx(row.scaled_error or row.recipe_error, rel=0.03), row


@pytest.mark.parametrize(
    ("change", "rules"),
    [
        # A scale that is a step old rounds an outlier that a fresh one would hit exactly.
        ({"error": 0.09, "scaled_error": 0.09, "left_headroom": 0.7}, []),
        ({"error": 0.09, "scaled_error": 0.09, "left_headroom": 0.3}, ["wrong-result"]),
        ({"error": 0.09}, ["wrong-result"]),
        ({"error": math.inf, "gain": None}, ["wrong-result"]),
        ({"error": 0.09, "drift": 0.05}, []),
        ({"staleness": 1.05}, []),
        ({"left_flushed": 0.6, "left_lost": 0.3}, []),
        ({"left_clipped": 0.005, "left_headroom": 0.6}, []),
        ({"left_clipped": 0.03, "left_headroom": 0.6}, ["out-of-range"]),
    ],
)
def test_near_misses(change, rules, tmp_path):
    constructed = audit("healthy_delayed")
    constructed.numerics[0] = replace(constructed.numerics[0], **change)

    assert [each["rule"] for each in findings(report_on(constructed, tmp_path))] == rules


def test_a_few_clipped_values_do_not_read_as_none(tmp_path):
    constructed = audit("healthy_delayed")
    change = {"error": 0.6, "scaled_error": 0.6, "left_headroom": 0.08, "left_clipped": 0.001}
    constructed.numerics[0] = replace(constructed.numerics[0], **change)

    (finding,) = findings(report_on(constructed, tmp_path))
    assert "under 1% clipped" in finding["evidence"][1]


def test_a_waiver_silences_one_layer(tmp_path):
    waiver = '[[allow]]\nmodules = ["layers.2"]\nrule = "wrong-result"\nreason = "known"\n'
    (tmp_path / "fp4audit.toml").write_text(waiver)

    assert fp4audit("report", DATA / "wrong_scales.fp4audit.xz", cwd=tmp_path).code == 0


def test_the_terminal_gives_the_worst_layers():
    text = fp4audit("report", DATA / "wrong_scales.fp4audit.xz").text

    assert re.search(
        r"worst Wgrad error 0\.[12]\d\d \(its recipe gives 0\.0\d\d\) in layers\.2", text
    )


def compare(*paths):
    return fp4audit("compare", "--format", "json", *paths)


def test_compare_fails_a_run_that_has_diverged():
    base, candidate = DATA / "no_format.fp4audit.xz", path_of("margin")

    result = compare(base, candidate)

    assert (result.code, len(result.findings("diverged"))) == (1, 1)
    assert result.json["candidate"]["errors"]["fprop"]["median"] > 0.5
    assert result.json["base"]["gradient_norms"].keys() == {"3", "12"}
    assert re.search(
        r"gradient norm, step 12 [\d.]+ [\d.]+", fp4audit("compare", base, candidate).text
    )
    assert not compare(candidate, base).findings("diverged")


@pytest.mark.parametrize(
    ("scale", "first", "said"),
    [(1.03, 1, None), (math.inf, 1, "diverged"), (4, 4, "different losses")],
)
def test_compare_minds_only_losses_that_part(tmp_path, scale, first, said):
    candidate = recording("clean_current")
    for step in candidate.steps:
        step.loss *= first if step.step == 1 else scale

    result = compare(real("clean_current"), saved(candidate, tmp_path))

    spoken = json.dumps(result.json["findings"] + result.json["notes"])
    assert (said in spoken) if said else spoken == "[]"


@pytest.mark.parametrize("candidate", ["nanochat_fp8", "nanochat_no_abs"])
def test_compare_finds_a_run_that_does_not_learn(candidate):
    found = compare(path_of("nanochat_bf16"), path_of(candidate)).findings("diverged")

    assert [each["step"] for each in found] == ([8] if candidate == "nanochat_no_abs" else [])


@pytest.mark.parametrize(
    "names",
    [
        ("bf16_nothing_requested", "clean_block", "clean_delayed", "cuda_graphs"),
        ("aligned", "misaligned"),
    ],
)
def test_healthy_runs_have_not_diverged_whatever_their_seeds(names):
    for base, candidate in permutations(names, 2):
        result = compare(real(base), real(candidate))
        assert not result.findings("diverged")
        assert "divergence is not judged" not in result.stdout


@pytest.mark.parametrize(
    ("base", "candidate", "step"),
    [
        (lambda n: 10 - 0.7 * n, lambda n: 10 - 0.7 * max(n - 2, 0), None),  # as delayed scaling
        (lambda n: 10 - 0.02 * n, lambda n: 10.4 - 0.02 * n, None),
        (lambda n: 10 + 0.2 * (n % 3), lambda n: 10 + 0.7 * (n % 2), None),
        (lambda n: 10 - 0.05 * n, lambda n: 10, 6),
        (lambda n: 10, lambda n: 10 + 90 * (n % 2), 2),
        (lambda n: 10, lambda n: 10 if n < 11 else 1e6, 12),
        (lambda n: 10, lambda n: 10 if n < 4 else math.nan, 5),
        (lambda n: 10, lambda n: math.inf if n == 10 else 10, None),
    ],
)
def test_constructed_curves(tmp_path, base, candidate, step):
    paths = []
    for role, curve in {"base": base, "candidate": candidate}.items():
        run = recording("clean_current")
        for each in run.steps:
            each.loss = float(curve(each.step - 1))
        (tmp_path / role).mkdir()
        paths.append(saved(run, tmp_path / role))

    assert [each["step"] for each in compare(*paths).findings("diverged")] == [step] * bool(step)


def test_a_real_run_that_turned_nan_keeps_that_when_saved(tmp_path):
    fp4audit("report", "--save", tmp_path / "saved", DATA / "nanochat_wrong_scale.tar.xz")

    result, texts = in_every_format(tmp_path / "saved", tmp_path, "--format", "json")
    compared = compare(path_of("nanochat_bf16"), tmp_path / "saved")

    assert [each["step"] for each in result.findings("dead-gradients")] == [3]
    assert all("first seen in step 3" in " ".join(text.split()) for text in texts.values())
    assert [each["step"] for each in compared.findings("diverged")] == [3]
    assert compared.json["candidate"]["losses"]["3"] is None


def test_compare_says_what_it_lacks_and_warns_of_a_slower_run():
    fast, slow = real("clean_current"), real("bf16_nothing_requested")

    assert "Neither run has gradient norms or errors" in fp4audit("compare", fast, slow).text
    (finding,) = compare(fast, slow).findings("slower")
    assert finding["severity"] == "warning"
    assert finding["message"] == "the step changed by +33.4% ±3.9%"
    assert not compare(slow, fast).findings("slower")
