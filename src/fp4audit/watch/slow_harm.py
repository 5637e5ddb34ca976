"""The rules that only `watch` has. Each judges the series up to the look that `report` judged."""

from collections.abc import Sequence
from typing import Protocol

from fp4audit.verdict.finding import Results
from fp4audit.verdict.judge import Report
from fp4audit.watch import range_drift, zeroed_gradients
from fp4audit.watch.series import Point


class SeriesRule(Protocol):
    RULE: str

    def check(self, points: Sequence[Point], report: Report) -> Results: ...


RULES: tuple[SeriesRule, ...] = (range_drift, zeroed_gradients)
