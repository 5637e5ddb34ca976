"""`watch` on what trainers do to their optimizers and states. These are imitations, on the CPU."""

import pytest
from support import JOBS, needs_torch
from watching import course, looked_at, report, watch

pytestmark = needs_torch


def report_on(case, folder, every=200):
    watched = watch(folder, JOBS / "like_trainers.py", case, every=every)
    assert watched.code == 0, watched.stderr
    return report(folder)


def test_a_load_that_steps_an_inner_optimizer_hides_no_step(tmp_path):
    result = report_on("resumed_after_100", tmp_path)

    assert (result.code, result.json["campaign"]["first_step"]) == (0, 101)
    assert looked_at(result) == [102, 105, 112]


@pytest.mark.parametrize(("case", "step"), [("fresh", 12), ("pretrained", 2)])
def test_only_loaded_weights_get_an_early_verdict_on_their_numbers(tmp_path, case, step):
    assert course(report_on(case, tmp_path)) == [("wrong-result", ["layers.2"], None, step, None)]


@pytest.mark.parametrize("case", ["converted", "dropped", "uncopied", "starved"])
def test_weights_that_stop_moving_need_not_wait_for_the_next_usual_look(tmp_path, case):
    result = report_on(case, tmp_path, every=20)

    # The look in step 21 saw that they had moved since step 12, but not that they still did.
    assert course(result) == [("weights-not-updated", ["layers.1"], 12, 30, None)]


def test_nor_need_those_that_thaw_and_never_move(tmp_path):
    result = report_on("thawed_and_starved", tmp_path, every=30)

    assert course(result) == [("weights-not-updated", ["layers.1"], 12, 40, None)]


def test_a_finding_that_another_rule_takes_over_has_not_cleared(tmp_path):
    assert sorted(course(report_on("lagging", tmp_path, every=20))) == [
        ("weights-disagree", ["layers.1"], 12, 21, None),
        ("weights-not-updated", ["layers.1"], 12, 30, None),
    ]


@pytest.mark.parametrize(("every", "found_by"), [(100, 101 + 9 + 27), (10, 61)])
def test_masters_that_move_slowly_are_given_more_steps(tmp_path, every, found_by):
    result = report_on("starved_at_a_low_rate", tmp_path, every)

    ((rule, layers, absent, step, cleared),) = course(result)
    assert (rule, layers, cleared) == ("weights-not-updated", ["layers.1"], None)
    assert absent < 14 < step <= found_by


@pytest.mark.parametrize(
    ("case", "further"), [("mastered", []), ("thawed", []), ("fed_now_and_then", [21])]
)
def test_weights_that_rest_for_a_step_cost_one_look_and_are_no_finding(tmp_path, case, further):
    result = report_on(case, tmp_path, every=30)

    assert (result.code, course(result)) == (0, [])
    assert looked_at(result) == sorted([12, 31, 61, *further])
