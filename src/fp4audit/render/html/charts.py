"""The geometry of bar and line charts, in shares of the space that the page gives them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fp4audit.precision import BITS, MIXED, UNKNOWN
from fp4audit.wording import duration

# Takes up room and shows nothing: it lets a waterfall's bars float.
BLANK = "blank"
_ROUND_STEPS = (1, 2, 5, 10)
_MOST_TICKS = 6


class Segment(NamedTuple):
    colour: str  # a class of the style sheet
    value: float
    title: str = ""
    text: str = ""  # shown inside, if there is room


@dataclass
class Bar:
    label: str
    lanes: list[list[Segment]]  # one below the other, each stacked from the left
    figure: str = ""
    detail: str = ""
    tick: Segment | None = None  # a value to compare with
    alert: str = ""  # why the figure deserves a look


@dataclass
class BarChart:
    bars: list[Bar]
    legend: dict[str, str] = field(default_factory=dict)  # the words for each colour
    hidden: int = 0

    @cached_property
    def scale(self) -> float:
        ends = [sum(part.value for part in lane) for bar in self.bars for lane in bar.lanes]
        ticks = [bar.tick.value for bar in self.bars if bar.tick]
        return max([*ends, *ticks], default=0) or 1

    def place(self, lane: list[Segment]) -> Iterator[tuple[Segment, float, float]]:
        """Each visible segment, with its start and width."""
        start = 0.0
        for segment in lane:
            width = max(segment.value, 0) / self.scale
            if segment.colour != BLANK and width:
                yield segment, start, width
            start += width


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
    x: Axis
    y: Axis
    series: list[Series]
    bands: list[Band] = field(default_factory=list)

    @property
    def legend(self) -> dict[str, str]:
        return {series.stroke: series.name for series in self.series}

    def polyline(self, series: Series) -> str:
        """Within a square of side 1, whose y grows downwards."""
        places = ((self.x.share(x), 1 - self.y.share(y)) for x, y in series.points)
        return " ".join(f"{x:.4f},{y:.4f}" for x, y in places)


def timed(colour: str, name: str, time: float) -> Segment:
    return Segment(colour, time, f"{name}: {duration(time)}", duration(time))


def precision_colour(precision: str) -> str:
    return precision if precision in BITS or precision == MIXED else UNKNOWN


def work_lane(shares: dict[str, float]) -> list[Segment]:
    """The share of GEMM work in each precision."""
    labels = {name: f"{share:.1%} {name.upper()}" for name, share in shares.items()}
    return [
        Segment(precision_colour(name), share, labels[name], labels[name])
        for name, share in shares.items()
    ]
