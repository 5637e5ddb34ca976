"""`watch` on jobs that turn delayed scaling on. It is an imitation, on the CPU."""

import pytest
from delayed_cases import FORGETFUL, HEALTHY, report_on, wrong_results
from support import needs_torch
from watching import course, looked_at

pytestmark = needs_torch


@pytest.mark.parametrize("name", HEALTHY)
def test_the_first_scales_are_not_blamed_but_the_later_ones_are_judged(name, tmp_path):
    launches, vouching = HEALTHY[name]
    result = report_on(launches, tmp_path)

    assert (result.code, course(result), result.json["numbers_judged"]) == (0, [], 1)
    assert min(step for step in looked_at(result) if step > vouching - 5) == vouching


def test_a_history_that_is_lost_at_a_resume_is_found(tmp_path):
    assert wrong_results(report_on(FORGETFUL, tmp_path)) == [(20, 22)]


def test_scales_that_never_leave_their_start_are_found(tmp_path):
    assert wrong_results(report_on(["28 21 stuck"], tmp_path)) == [(12, 25)]
