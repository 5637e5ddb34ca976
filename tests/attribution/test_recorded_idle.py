"""Idle time by cause, in runs of examples/idle_time.py on a GPU."""

import pytest
from support import ROOT, fp4audit

DATA = ROOT / "tests" / "data" / "step"


def report(file):
    return fp4audit("report", "--format", "json", DATA / file)


@pytest.mark.parametrize(
    ("fault", "cause", "line"), [("loader", "data-loading", 19), ("item", "synchronization", 27)]
)
def test_the_largest_cause_is_named_with_its_line(fault, cause, line):
    step = report(f"idle_{fault}.tar.xz").json

    largest = step["idle"][0]
    assert (largest["cause"], largest["source"]) == (cause, f"idle_time.py:{line}")
    assert any(largest["source"] in each["what"] for each in step["whole_step"]["held_back_by"])


def test_their_healthy_twin_is_told_of_neither():
    result = report("idle_healthy.fp4audit.xz")

    assert result.findings("host-bound") == []
    assert {"data-loading", "synchronization"}.isdisjoint(x["cause"] for x in result.json["idle"])
