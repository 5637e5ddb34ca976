"""The rules on gradients and weights, on recordings of the jobs in examples/gradients."""

import pytest
from gradient_cases import AUDITS, CASES, assert_expected
from support import fp4audit, report_on

import fp4audit as api


def report(name):
    return fp4audit("report", "--format", "json", AUDITS / f"{name}.fp4audit.xz")


@pytest.mark.parametrize("name", CASES)
def test_each_fault_fails_and_its_twin_passes(name):
    assert_expected(name, report(name))


def test_only_the_layers_whose_masters_are_not_copied_are_named():
    (finding,) = report("masters_half_copied").findings("weights-disagree")

    assert finding["modules"] == ["layers.1.up", "layers.1.down"]


@pytest.mark.parametrize("name", ["production", "nanochat", "torchtitan"])
def test_graphed_and_compiled_frameworks_pass_with_all_numbers_judged(name):
    result = report(name)

    assert (result.code, result.json["numbers_judged"]) == (0, 1)


@pytest.mark.parametrize(
    ("name", "cause"), [("margin_in_graphs", "a margin of 16"), ("nanochat_no_abs", "casts")]
)
def test_their_faults_are_found(name, cause):
    (finding,) = report(name).findings("wrong-result")

    assert cause in finding["cause"]


# The first figures are those of a healthy look at this job, in its step 51.
@pytest.mark.parametrize(("distance", "code"), [(0.047, 0), (0.2, 1)])
def test_a_lucky_rounding_is_no_measure_for_compiled_code(distance, code, tmp_path):
    audit = api.report(AUDITS / "torchtitan.fp4audit.xz").audit
    row = next(each for each in audit.numerics if each.pass_ == "wgrad")
    row.error = row.recipe_error = row.compiled_noise = 0.013
    row.compiled_error = distance

    result = report_on(audit, tmp_path)

    assert (result.code, len(result.findings("wrong-result"))) == (code, code)


def test_megatrons_fp8_gradients_lie_near_those_of_its_bf16_twin():
    audits = (AUDITS / f"twin_{name}.fp4audit.xz" for name in ("bf16", "fp8"))

    result = fp4audit("compare", *audits)

    assert "on the same weights and data" in result.text
    assert "the median error is 0.09" in result.text
    assert "gradient-differs" not in result.text
