"""A campaign on the HTML page: layers against steps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import median

from fp4audit.render.document import Section
from fp4audit.render.html.charts import Axis, LineChart, Series
from fp4audit.render.html.heat_map import UNJUDGED, heat, heat_names
from fp4audit.render.html.timeline import RankLanes, Stripe, Timelines
from fp4audit.watch.gauges import GAUGES
from fp4audit.watch.series import Episode, Mark, Point, Stretch
from fp4audit.wording import INDEX, count, fold, some

# Steps fall into slots, and layers into rows, so that a page's size has a bound.
_SLOTS, _MOST_ROWS, _MOST_SINGLED_OUT, _MOST_EPISODES = 400, 32, 10, 20
_TREND = "kurtosis"
_UNWATCHED = "unwatched"
_COLOURS = {"error": "erring", "warning": "warned"}


class Course(Timelines):
    macro = "course"


def sections(
    points: Sequence[Point],
    marks: Sequence[Mark],
    episodes: Sequence[Episode],
    stretches: Sequence[Stretch],
) -> list[Section]:
    episodes = [each for each in episodes if each.finding.severity in _COLOURS]
    if not (points or marks or episodes or stretches):
        return []
    sheet = _Sheet(points, marks, episodes, stretches)
    found = [sheet.overview()]
    for name in GAUGES:
        if any(point.gauges.get(name) for point in points):
            found += [sheet.trend(name)] if name == _TREND else []
            found.append(sheet.heat_map(name))
    return found


class _Sheet:
    """What all of a page's charts share: the axis of steps, and the rows of layers."""

    def __init__(
        self,
        points: Sequence[Point],
        marks: Sequence[Mark],
        episodes: Sequence[Episode],
        stretches: Sequence[Stretch],
    ) -> None:
        self.points = sorted(points, key=lambda point: (point.step, point.time))
        # Open findings first, and of those errors.
        self.episodes = sorted(
            episodes,
            key=lambda e: (e.cleared_step is not None, e.finding.severity, -e.last_step),
        )
        steps = [each.step for each in points] + [each.step for each in marks]
        steps += [step for each in stretches for step in (each.after_step, each.before_step)]
        steps += [step for e in episodes for step in (_start(e), e.cleared_step or e.last_step)]
        # The latest look needs a width too.
        end = max(steps) + max((max(steps) - min(steps)) / 50, 1)
        self.axis = Axis(min(steps), end, "{:,.0f}".format, 1)
        self.unwatched = {
            slot
            for each in stretches
            for slot in self._slots(each.after_step + 1, each.before_step)
        }
        self.looks: dict[int, list[int]] = defaultdict(list)  # the points that a slot shows
        ends = [*(point.step for point in self.points[1:]), end]
        for at, (point, until) in enumerate(zip(self.points, ends, strict=False)):
            own, *later = self._slots(point.step, until)
            for slot in (own, *(slot for slot in later if slot not in self.unwatched)):
                self.looks[slot].append(at)
        self.events = self._events(marks, stretches)
        self.groups = _groups(self.points, self.episodes)
        self.findings = [self._findings(set(group)) for group in self.groups]

    def overview(self) -> Section:
        rows = [self._episode(each) for each in self.episodes[:_MOST_EPISODES]]
        looks = {self._slots(point.step)[0] for point in self.points}
        kept = _row("looks", [_stripe("look", count(len(self.points), "kept look"), looks)])
        lead = "Steps run from left to right. A finding lasts until the look that cleared it."
        if hidden := len(self.episodes) - len(rows):
            lead += f" {count(hidden, 'more finding')} not drawn."
        return Section("The campaign", lead, chart=self._chart([kept, *self.events, *rows], {}))

    def heat_map(self, name: str) -> Section:
        gauge = GAUGES[name]
        rows = [self._layers(name, *each) for each in zip(self.groups, self.findings, strict=True)]
        lead = "The worst of all ranks and passes, from each look to the next."
        if any(len(group) > 1 for group in self.groups):
            lead += " A row of several layers shows the worst, and names it when pointed at."
        legend = heat_names(gauge.levels, gauge.pattern)
        del legend[UNJUDGED]
        chart = self._chart([*self.events, *rows], legend)
        return Section(f"{gauge.title}, by layer", lead, chart=chart, is_folded=name == _TREND)

    def trend(self, name: str) -> Section:
        looks = [(p.step, list(own.values())) for p in self.points if (own := p.gauges.get(name))]
        looks.append((looks[-1][0] + 1, looks[-1][1]))  # one look alone would draw no line
        series = [
            Series(label, stroke, [(step, pick(values)) for step, values in looks])
            for label, stroke, pick in (
                ("the highest layer", "solid", lambda values: max(values)),
                ("the median layer", "dashed", median),
            )
        ]
        top = max(value for _, value in series[0].points)
        chart = LineChart(GAUGES[name].title, self.axis, Axis(0, 1.1 * top, "{:,g}".format), series)
        lead = "Normal values have 3, and outliers raise it. It is a trend, and raises no alarm."
        return Section(GAUGES[name].title, lead, chart=chart)

    def _slots(self, start: float, end: float = -math.inf) -> range:
        """At least one."""
        first, last = (int(self.axis.share(step) * _SLOTS) for step in (start, max(start, end)))
        first = min(first, _SLOTS - 1)
        return range(first, max(last, first + 1))

    def _span(self, episode: Episode) -> range:
        return self._slots(_start(episode), episode.cleared_step or self.axis.high)

    def _chart(self, rows: list[RankLanes], legend: dict[str, str]) -> Course:
        named = {each.colour: each.name for row in rows for each in row.lanes[0] if each.name}
        return Course(rows, self.axis, legend | named)

    def _events(self, marks: Sequence[Mark], stretches: Sequence[Stretch]) -> list[RankLanes]:
        rows = []
        for kind in sorted({mark.kind for mark in marks}):
            steps = sorted(mark.step for mark in marks if mark.kind == kind)
            title = f"{kind} before step {some((f'{step:,}' for step in steps), 8)}"
            stripe = _stripe("event", title, {self._slots(step)[0] for step in steps})
            rows.append(_row(count(len(steps), kind), [stripe]))
        if stretches:
            between = (f"{each.after_step:,} and {each.before_step:,}" for each in stretches)
            title = f"unwatched between steps {some(between, 8)}"
            rows.append(_row(_UNWATCHED, [_stripe(_UNWATCHED, title, self.unwatched, _UNWATCHED)]))
        return rows

    def _episode(self, episode: Episode) -> RankLanes:
        finding, severity = episode.finding, episode.finding.severity
        end = "open" if episode.cleared_step is None else f"cleared in {episode.cleared_step:,}"
        title = f"{finding.message}: from step {_start(episode):,}, {end}"
        stripe = _stripe(_COLOURS[severity], title, self._span(episode), severity)
        return _row(finding.rule, [stripe], some(fold(finding.where.modules), 2))

    def _findings(self, layers: set[str]) -> list[Stripe]:
        """Lines along a row's foot. Errors are drawn last, and so on top."""
        stripes = []
        for severity in reversed(_COLOURS):
            own = [
                each
                for each in self.episodes
                if each.finding.severity == severity
                and not layers.isdisjoint(each.finding.where.modules)
            ]
            if own:
                title = some(f"{each.finding.rule} from step {_start(each):,}" for each in own)
                slots = set().union(*map(self._span, own))
                stripes.append(_stripe(_COLOURS[severity], title, slots, severity, top=0.7))
        return stripes

    def _layers(self, name: str, group: list[str], findings: list[Stripe]) -> RankLanes:
        gauge = GAUGES[name]
        worst = [
            max(((own[layer], layer, point.step) for layer in group if layer in own), default=None)
            for point in self.points
            for own in [point.gauges.get(name, {})]
        ]
        cells: dict[str, dict[int, tuple[float, str, int]]] = defaultdict(dict)
        for slot, looks in self.looks.items():
            if cell := max(filter(None, (worst[at] for at in looks)), default=None):
                cells[heat(cell[0], gauge.levels)][slot] = cell
        stripes = []
        for colour, own_cells in cells.items():
            value, layer, step = max(own_cells.values())
            title = f"{layer}: up to {gauge.pattern.format(value)}, in step {step:,}"
            stripes.append(_stripe(colour, title, own_cells))
        return _row(_label(group), [*stripes, *findings])


def _start(episode: Episode) -> int:
    return episode.last_step if episode.finding.step is None else episode.finding.step


def _groups(points: Sequence[Point], episodes: Sequence[Episode]) -> list[list[str]]:
    """Neighbours share a row where they must, but the first layers of findings have their own."""
    named = [each.finding.where.modules for each in episodes]
    known = set[str]().union(*named, *(own for point in points for own in point.gauges.values()))
    layers = sorted(known, key=lambda layer: INDEX.sub(lambda number: number[0].zfill(9), layer))
    if len(layers) <= _MOST_ROWS:
        return [[layer] for layer in layers]
    few = dict.fromkeys(layer for own in named if len(own) <= _MOST_SINGLED_OUT for layer in own)
    singled_out = list(few)[:_MOST_SINGLED_OUT]
    size = math.ceil(len(layers) / (_MOST_ROWS - len(singled_out)))
    # A band keeps its place, so one that is cut by a single layer goes on below it.
    keys = {layer: layer if layer in singled_out else at // size for at, layer in enumerate(layers)}
    return [list(group) for _, group in groupby(layers, keys.get)]


def _label(group: list[str]) -> str:
    if len(group) == 1:
        return group[0]
    return f"{group[0]} and {len(group) - 1} more"


def _row(label: str, stripes: list[Stripe], detail: str = "") -> RankLanes:
    return RankLanes(label, detail, _SLOTS, [stripes])


def _stripe(
    colour: str, title: str, slots: Iterable[int], name: str = "", top: float = 0
) -> Stripe:
    runs = groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0])
    spans = ([slot for _, slot in run] for _, run in runs)
    path = "".join(f"M{span[0]} {top:g}h{len(span)}V1H{span[0]}" for span in spans)
    return Stripe(colour, name, title, path)
