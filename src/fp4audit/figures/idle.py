"""Why a GPU idles in an untraced step."""

from dataclasses import replace
from typing import NamedTuple

from fp4audit.audit.model import Audit, IdleTime


class Cause(NamedTuple):
    title: str
    is_per_launch: bool = False  # and so stretched by tracing


CAUSES = {
    "data-loading": Cause("data loading"),
    "synchronization": Cause("synchronizations", True),
    "launches": Cause("launches", True),
    "optimizer": Cause("the optimizer's host work", True),
    "garbage-collection": Cause("garbage collection"),
    "other-work": Cause("other host work"),
    "unexplained": Cause("unexplained"),
}


def idle_causes(audit: Audit, rank: int, idle_us: float) -> list[IdleTime]:
    """The traced steps' causes fitted to `idle_us`, the longest first. An older audit has none.

    What tracing added comes off the causes that it stretches. No cause is made longer than it was.
    """
    rows = [row for row in audit.idle_times if row.rank == rank and row.cause in CAUSES]
    if not rows:
        return []
    fitted, left_us = [], idle_us
    for is_per_launch in (False, True):
        alike = [row for row in rows if CAUSES[row.cause].is_per_launch == is_per_launch]
        seen_us = sum(row.step_us for row in alike)
        kept_us = min(seen_us, left_us)
        fitted += [replace(row, step_us=row.step_us * kept_us / (seen_us or 1)) for row in alike]
        left_us -= kept_us
    fitted.append(IdleTime(rank, "unexplained", left_us))
    return sorted((row for row in fitted if row.step_us), key=lambda row: -row.step_us)
