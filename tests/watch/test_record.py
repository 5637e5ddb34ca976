"""What a watched process keeps from one look for the next."""

import pytest

from fp4audit.probe.events import Recipe
from fp4audit.probe.plan import Plan
from fp4audit.probe.watch.record import LookRecord


@pytest.mark.parametrize("is_capture", [False, True])
def test_a_graph_that_is_captured_later_brings_its_recipe(is_capture):
    record = LookRecord(Plan("", "none"))
    first, later = (Recipe("DelayedScaling", "fp8", "delayed", {"margin": x}) for x in (0, 16))
    record.write(first)
    record.take([1])

    record.is_setting_up = is_capture
    record.write(later)
    record.pass_over()

    assert record.take([201]) == [later if is_capture else first]
