"""Under `watch`, the optimizer's gradient is held against the step's passes as in `check`."""

from support import JOBS, needs_torch
from watching import course, report, watch

pytestmark = needs_torch
JOB = JOBS / "sums.py"


def test_a_sum_that_is_cleared_between_microbatches_is_found(tmp_path):
    watch(tmp_path, JOB, "faulty")

    found = {(rule, *sorted(modules)) for rule, modules, *_ in course(report(tmp_path))}
    assert ("wrong-gradient", "assigned", "cleared") in found


def test_healthy_sums_are_judged(tmp_path):
    watch(tmp_path, JOB, "healthy")
    result = report(tmp_path)

    assert (result.code, course(result)) == (0, [])
    assert "wrong-gradient" not in result.json["unjudged"]


def test_an_update_that_is_skipped_in_a_look_raises_no_alarm(tmp_path):
    watch(tmp_path, JOB, "skipping", every=200)
    result = report(tmp_path)

    assert (result.code, course(result)) == (0, [])
    assert "skipped update" in result.json["unjudged"]["wrong-gradient"]
