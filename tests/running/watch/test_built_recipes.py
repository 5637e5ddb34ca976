"""`watch` on jobs that build a recipe and do not use it, or not yet. They imitate TE on the CPU."""

import pytest
from delayed_cases import report_on
from support import JOBS, needs_torch
from watching import course, report, watch_and_tell

pytestmark = needs_torch
UNUSED = "has been built, but no step has used it"


def told_of(folder, *arguments):
    """The job's standard error, and the rules whose findings were passed on."""
    watched, told = watch_and_tell(folder, *arguments)
    return watched.stderr, [each["rule"] for each in told]


@pytest.mark.parametrize(("steps", "code"), [(55, 3), (70, 0)])
def test_a_long_start_in_high_precision_is_watched_but_no_pass_yet(steps, code, tmp_path):
    result = report_on([f"{steps} 58 from_high"], tmp_path)

    assert (result.code, course(result), result.json["campaign"]["unwatched"]) == (code, [], [])
    assert (UNUSED in result.gaps) == bool(code)


def test_the_recipe_is_named_once_while_the_job_runs(tmp_path):
    stderr, told = told_of(tmp_path, JOBS / "delayed.py", 22, 99, "from_high")

    (line,) = (each for each in stderr.splitlines() if "missing evidence" in each)
    assert "DelayedScaling at " in line and "delayed.py:" in line and UNUSED in line
    assert told == []


def test_the_advised_flag_makes_that_a_finding(tmp_path):
    _, told = told_of(tmp_path, "--expect", "fp8", JOBS / "delayed.py", 13, 99, "from_high")

    assert (report(tmp_path).code, told) == (1, ["precision-fallback"])


def test_a_job_with_no_recipe_is_not_told_of_one(tmp_path):
    result = report_on(["13 99 from_high untold"], tmp_path)

    assert (result.code, "No low precision was requested" in result.gaps) == (3, True)


def test_a_recipe_is_lost_if_the_default_one_runs_in_its_place(tmp_path):
    _, told = told_of(tmp_path, JOBS / "delayed.py", 13, 1, "builds_nvfp4", "default-recipe")

    assert (report(tmp_path).code, told) == (1, ["precision-fallback"])


def test_it_may_be_for_later_if_the_job_has_chosen_another(tmp_path):
    result = report_on(["13 1 builds_nvfp4 recipe"], tmp_path)

    assert (result.code, course(result)) == (0, [])


@pytest.mark.parametrize(("given", "code"), [("default-recipe", 1), ("recipe", 0)])
def test_an_earlier_launch_in_fp8_does_not_hide_a_lost_recipe(given, code, tmp_path):
    result = report_on(["20 1 recipe", f"22 1 builds_nvfp4 {given}"], tmp_path)

    assert (result.code, len(result.findings("precision-fallback"))) == (code, code)


@pytest.mark.parametrize("given", ["default-recipe", "recipe", "converted"])
@pytest.mark.parametrize("built", ["nvfp4", "mxfp8"])
def test_nor_does_a_later_launch_in_plain_fp8_withdraw_it(built, given, tmp_path):
    result = report_on([f"20 1 builds_{built} default-recipe", f"22 1 {given}"], tmp_path)

    (finding,) = result.findings("precision-fallback")
    assert (finding["last_step"], finding["cleared_step"]) == (22, None)
