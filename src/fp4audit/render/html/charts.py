"""The geometry of line charts, in shares of the space that the page gives them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from fp4audit.precision import BITS, MIXED, UNKNOWN

_ROUND_STEPS = (1, 2, 5, 10)
_MOST_TICKS = 6


class Series(NamedTuple):
    name: str
    stroke: str  # solid or dashed
    points: Sequence[tuple[float, float]]


class Band(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    label: Callable[[float], str]
    finest_step: float = 0

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The places and labels of a few round values."""
        least = max((self.high - self.low) / _MOST_TICKS, self.finest_step)
        if not 0 < least < math.inf:
            return [(0.5, self.label(self.low))]
        magnitude = 10 ** math.floor(math.log10(least))
        step = next(each * magnitude for each in _ROUND_STEPS if each * magnitude >= least)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.share(each * step), self.label(each * step)) for each in multiples]


@dataclass
class LineChart:
    macro: ClassVar[str] = "lines"
    name: str  # for those who cannot see it
    x: Axis
    y: Axis
    series: list[Series]
    bands: list[Band] = field(default_factory=list)

    @property
    def legend(self) -> dict[str, str]:
        return {series.stroke: series.name for series in self.series}

    def polyline(self, series: Series) -> str:
        """Places the points in a square of side 1, whose y grows downwards."""
        places = ((self.x.share(x), 1 - self.y.share(y)) for x, y in series.points)
        return " ".join(f"{x:.4f},{y:.4f}" for x, y in places)


def precision_colour(precision: str) -> str:
    return precision if precision in BITS or precision == MIXED else UNKNOWN
