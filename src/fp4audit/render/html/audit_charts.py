"""The charts of an audit: the step's time, traffic, casts, Dgrad and memory."""

from itertools import groupby

from fp4audit.audit.model import Audit, Rank
from fp4audit.figures.budget import step_budget
from fp4audit.figures.communication import size
from fp4audit.precision import is_low
from fp4audit.render import traffic
from fp4audit.render.facts import gib, role_title
from fp4audit.render.html.charts import Axis, Band, Bar, BarChart, LineChart, Segment, Series, timed
from fp4audit.render.html.page import Table
from fp4audit.render.layer_rows import Row
from fp4audit.wording import duration, fold, some

_MOST_BARS = 16
_GIB = 2**30
_HEADROOM = 1.18  # above the highest line, for the names of the phases
_PHASE_TITLES = {"warmup": "warm-up"}


def budget_chart(audit: Audit, busiest: Rank) -> BarChart | None:
    """Of the first rank, and of the busiest if that is another."""
    if not audit.ranks:
        return None
    budgets = {rank.rank: step_budget(audit, rank.rank) for rank in (audit.ranks[0], busiest)}
    bars: list[Bar] = []
    legend = {}
    for rank, budget in budgets.items():
        if not (total := sum(budget.values())):
            continue
        lane = []
        for role, time in budget.items():
            text = f"{role_title(role)} {time / total:.0%}"
            lane.append(Segment(role, time, f"{text}, {duration(time)}", text))
            if time:
                figure = f" {duration(time)}" if len(budgets) == 1 else ""
                legend[role] = role_title(role) + figure
        label = f"rank {rank}, the busiest" if rank == busiest.rank else f"rank {rank}"
        bars.append(Bar(label if len(audit.ranks) > 1 else "", [lane], duration(total)))
    return BarChart(bars, legend) if bars else None


def traffic_table(audit: Audit) -> Table | None:
    if not (kinds := traffic.kinds(audit)):
        return None
    title = f"Rank {kinds[0].example.rank}, {traffic.period(kinds[0])}"
    headings = [title, "Operation", "Type", "Ranks", "Calls", "Size", "Exposed", "Hidden"]
    rows = []
    for kind in kinds[:_MOST_BARS]:
        row, layers = kind.example, some(fold(kind.modules), 2)
        what = [row.op or "", row.type or row.transport, str(row.group_size or "")]
        amount = [f"{round(kind.calls, 1):,g}", size(kind.bytes) if row.bits else "uncounted"]
        purpose = (
            f"{row.purpose}: {layers}{', and the rest' * kind.has_more}" if layers else row.purpose
        )
        rows.append([purpose, *what, *amount, *(kind.times or ("", ""))])
    width = None if any(kind.times for kind in kinds) else -2
    return Table(headings[:width], [row[:width] for row in rows])


def casts_chart(rows: list[Row], alerts: dict[str, str]) -> BarChart | None:
    bars, legend = [], {"gemm": "GEMMs", "quantization": "quantization"}
    for row in rows:
        if not (gain := row.gain):
            continue
        basis = "measured" if gain.measured else "estimated"
        tick = Segment(f"tick {basis}", gain.bf16_us, f"BF16: {duration(gain.bf16_us)}, {basis}")
        legend[tick.colour] = "BF16, measured" if gain.measured else "BF16, estimated (~)"
        lane = [
            timed("gemm", "GEMMs", gain.gemm_us),
            timed("quantization", "quantization", gain.quantize_us),
        ]
        bars.append(Bar(row.label, [lane], gain.text, _shape(row), tick, _alert(row, alerts)))
    return _chart(bars, legend)


def dgrad_chart(rows: list[Row], alerts: dict[str, str]) -> BarChart | None:
    bars = []
    for row in rows:
        low = {ran.example.pass_: ran for ran in row.ran if is_low(ran.example.executed)}
        fprop, dgrad = low.get("fprop"), low.get("dgrad")
        if not (fprop and dgrad and fprop.gemm_us and dgrad.gemm_us):
            continue
        lanes = [
            [
                timed(name, name.title(), ran.gemm_us or 0),
                timed("quantization", f"{name.title()}'s casts", ran.quantize_us),
            ]
            for name, ran in (("fprop", fprop), ("dgrad", dgrad))
        ]
        ratio = f"{dgrad.gemm_us / fprop.gemm_us:.2f}x"
        bars.append(Bar(row.label, lanes, ratio, _shape(row), alert=_alert(row, alerts)))
    return _chart(bars, {"fprop": "Fprop", "dgrad": "Dgrad", "quantization": "their casts"})


def memory_chart(audit: Audit) -> LineChart | None:
    """Of the rank with the highest peak."""
    if not audit.ranks:
        return None
    rank = max(audit.ranks, key=lambda rank: rank.nvml_peak_bytes or 0)
    samples = [sample for sample in audit.samples if sample.rank == rank.rank]
    own = [(s.seconds, s.process_bytes / _GIB) for s in samples if s.process_bytes]
    points = own or [(s.seconds, s.device_bytes / _GIB) for s in samples if s.device_bytes]
    if len(points) < 2:
        return None
    start, end = points[0][0], points[-1][0]
    of_rank = f" on rank {rank.rank}" if len(audit.ranks) > 1 else ""
    series = [
        Series(f"{'the process' if own else 'the whole GPU'}{of_rank}, by NVML", "solid", points)
    ]
    if peak := rank.allocator_peak_bytes:
        level = [(start, peak / _GIB), (end, peak / _GIB)]
        series.append(Series(f"peak of torch's allocator, {gib(peak)}", "dashed", level))
    bands: list[Band] = []
    for phase, members in groupby(samples, key=lambda sample: sample.phase):
        since, until = bands[-1].end if bands else start, max(s.seconds for s in members)
        if until > since:
            bands.append(Band(_PHASE_TITLES.get(phase, phase), since, min(until, end)))
    highest = max(size for each in series for _, size in each.points)
    x = Axis(start, end, lambda seconds: f"{seconds:g} s")
    return LineChart(x, Axis(0, highest * _HEADROOM, lambda size: f"{size:g} GiB"), series, bands)


def _shape(row: Row) -> str:
    gemm = next(ran.example for ran in row.ran if is_low(ran.example.executed))
    _, inputs, outputs = gemm.forward_shape
    features = f"{inputs} \N{RIGHTWARDS ARROW} {outputs}, " if inputs and outputs else ""
    return features + gemm.executed.upper()


def _alert(row: Row, alerts: dict[str, str]) -> str:
    return alerts.get(row.modules[0], "")


def _chart(bars: list[Bar], legend: dict[str, str]) -> BarChart | None:
    shown = bars if len(bars) <= _MOST_BARS else sorted(bars, key=lambda bar: not bar.alert)
    return BarChart(shown[:_MOST_BARS], legend, len(shown[_MOST_BARS:])) if bars else None
