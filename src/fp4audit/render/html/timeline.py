"""One step as a timeline, for the ranks that differ."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp4audit.audit.lanes import COMMUNICATION, COMPUTE, IDLE
from fp4audit.audit.model import ROLES, Timeline
from fp4audit.render.document import Section
from fp4audit.render.html.charts import Axis, precision_colour
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration, spans

_MOST_ROWS = 8
# Two ranks are alike if at no moment one is this share of a step ahead in any kind of work.
_ALIKE = 0.05
_MOMENTS = 20


class Stripe(NamedTuple):
    """All the time that one kind of work takes in a lane."""

    colour: str
    name: str
    title: str
    path: str  # in slots


class RankLanes(NamedTuple):
    label: str
    detail: str
    slots: float  # across the whole chart
    lanes: list[list[Stripe]]


@dataclass
class Timelines:
    macro: ClassVar[str] = "timelines"
    rows: list[RankLanes]
    axis: Axis
    legend: dict[str, str]


def timeline_section(report: Report) -> Section:
    lines = [line for line in report.audit.timelines if line.compute and line.duration_us]
    if not lines:
        return Section("One step")
    # A finding about a few of the ranks shows one of them, however small the difference is.
    named = [f.where.ranks[0] for f in report.findings if 0 < len(f.where.ranks) < len(lines)]
    groups = _distinct(lines, named)
    longest = max(lines[at].duration_us for at in groups)
    rows = [_row(lines[at], others, longest) for at, others in sorted(groups.items())]
    levels = zip_longest(*(row.lanes for row in rows), fillvalue=())
    shapes = [shape for level in levels for lane in level for shape in lane]
    names: dict[str, dict[str, None]] = {}
    for shape in shapes:
        names.setdefault(shape.colour, {})[shape.name] = None
    legend = {colour: " or ".join(of) for colour, of in names.items()} | {"track": "idle"}
    third = ", then communication" if any(line.communication for line in lines) else ""
    lead = (
        f"Step {lines[0].step}, under the profiler: GEMMs, below them other kernels{third}. "
        "Kernels too short to draw are pooled."
    )
    axis = Axis(0, longest / 1000, lambda ms: f"{ms:g} ms")
    return Section("One step", lead, chart=Timelines(rows, axis, legend))


def _distinct(lines: list[Timeline], named: Iterable[int]) -> dict[int, list[int]]:
    """The positions of the timelines to draw, each with the other ranks that are most like it."""
    progress = np.array([_progress(line) for line in lines]) / lines[0].duration_us
    position = {line.rank: at for at, line in enumerate(lines)}
    wanted = list(dict.fromkeys([0, *(position[rank] for rank in named if rank in position)]))
    distances: dict[int, NDArray[np.float64]] = {}
    while wanted and len(distances) < _MOST_ROWS:
        at = wanted.pop(0)
        distances[at] = np.abs(progress - progress[at]).max(axis=1)
        nearest = np.min(list(distances.values()), axis=0)
        if not wanted and nearest.max() > _ALIKE:
            wanted.append(int(nearest.argmax()))
    groups: dict[int, list[int]] = {at: [] for at in distances}
    drawn = list(groups)
    for at, best in enumerate(np.argmin(list(distances.values()), axis=0)):
        if at not in groups:
            groups[drawn[best]].append(lines[at].rank)
    return groups


def _progress(line: Timeline) -> list[float]:
    """How long each kind of work has taken by each of a few moments."""
    slot_us = line.duration_us / len(line.compute)
    moments = [len(line.compute) * (1 + part) // _MOMENTS for part in range(_MOMENTS)]
    counted = [(line.compute, letter) for letter in COMPUTE.values()]
    counted += [(line.communication.ljust(len(line.compute), IDLE), IDLE)]
    return [slot_us * lane.count(letter, 0, end) for lane, letter in counted for end in moments]


def _row(line: Timeline, others: list[int], longest_us: float) -> RankLanes:
    slots = len(line.compute)
    slot_us = line.duration_us / slots
    computing = list(_shapes(line.compute, COMPUTE, slot_us))
    lanes = [[s for s in computing if (s.name in ROLES) == is_rest] for is_rest in (False, True)]
    if line.communication:
        lanes.append(list(_shapes(line.communication, COMMUNICATION, slot_us)))
    pairs = zip(line.compute, line.communication or IDLE * slots, strict=False)
    idle = sum(pair == (IDLE, IDLE) for pair in pairs) / slots
    label = f"rank {line.rank}" + (f" (alike: {spans(others, 3)})" if others else "")
    detail = f"{duration(line.duration_us)}, idle {idle:.0%}"
    return RankLanes(label, detail, round(longest_us / slot_us, 2), lanes)


def _shapes(lane: str, letters: Mapping[str, str], slot_us: float) -> Iterator[Stripe]:
    for kind, letter in letters.items():
        if runs := [run.span() for run in re.finditer(f"{letter}+", lane)]:
            if letters is COMMUNICATION:
                colour = name = "pipeline" if kind == "pipeline" else "communication"
                title = f"communication of {kind}" if kind not in ("other", name) else name
            elif kind in ROLES:
                colour = name = title = kind
            else:
                colour, name = precision_colour(kind), f"{kind.upper()} GEMMs"
                title = name
            path = "".join(f"M{start} 0H{end}V1H{start}z" for start, end in runs)
            yield Stripe(colour, name, f"{title}: {duration(lane.count(letter) * slot_us)}", path)
