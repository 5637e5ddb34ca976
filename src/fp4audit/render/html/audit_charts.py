"""The sections of a report that only a page has room for."""

from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import groupby

from fp4audit.audit.model import Audit
from fp4audit.checks import dgrad_slowdown, quantization_dominated
from fp4audit.figures.budget import step_budget
from fp4audit.figures.communication import size
from fp4audit.precision import is_low
from fp4audit.render import rehearsal, traffic
from fp4audit.render.document import Bar, Fact, Section, Segment, Table, TableRow, Tag, single_bar
from fp4audit.render.facts import gib, role_title
from fp4audit.render.html.charts import Axis, Band, LineChart, Series
from fp4audit.render.html.error_map import error_map
from fp4audit.render.html.precision_maps import layer_map, rank_map
from fp4audit.render.html.timeline import timeline_section
from fp4audit.render.layer_rows import LayerGroup
from fp4audit.render.marks import Mark, Marks, tone
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration, fold, short_kernel, some

_MOST_ROWS, _MOST_KERNELS, _MOST_LOG_LINES = 16, 20, 50
_GIB = 2**30
_HEADROOM = 1.18  # above the highest line, for the names of the phases
_PHASE_TITLES = {"warmup": "warm-up"}


def charts(report: Report, marks: Marks, groups: list[LayerGroup]) -> Iterator[Section]:
    audit = report.audit
    period = "step" if any(rank.steps for rank in audit.ranks) else "trace"
    yield _rehearsal(report)
    lead = "The precision of each layer and pass. Point at a cell for its details."
    yield Section("What ran", lead, chart=layer_map(audit, marks))
    lead = (
        "Each result's distance from the exact product, relative to that product. "
        "Point at a cell for what its recipe gives."
    )
    yield Section("How right the numbers are", lead, chart=error_map(report))
    lead = "The lowest precision on each rank, or the one that a finding is about."
    yield Section("Ranks", lead, chart=rank_map(audit, marks))
    yield _budget(report, period)
    yield timeline_section(report)
    yield _traffic(audit)
    yield _casts(groups, marks.named_by(quantization_dominated.RULE), period)
    yield _dgrad(groups, marks.named_by(dgrad_slowdown.RULE))
    yield Section("Memory over time", chart=_memory(audit))


def evidence(audit: Audit, marks: Marks) -> Iterator[Section]:
    has_layers = any(gemm.module for gemm in audit.gemms)
    kernels = Table(["Kernel", "Precision", "GEMM time"], list(_kernels(audit, marks)))
    yield Section("The GEMM kernels that took longest", table=kernels, is_folded=has_layers)
    yield Section("Versions and logs", facts=list(_origin(audit)), is_folded=True)


def _rehearsal(report: Report) -> Section:
    lines = (rehearsal.cells(report, rank) for rank in rehearsal.ranks(report))
    rows = [TableRow(name, figures) for name, *figures in lines]
    lead = (
        "Each rank ran alone, with stand-ins for its peers. "
        "Figures are for one step, and memory is without NCCL's buffers."
    )
    return Section("Rehearsal", lead, Table(["Rank", "Memory", "Time", "Traffic"], rows))


def _budget(report: Report, period: str) -> Section:
    """Shows the first rank's time by role, and the busiest rank's if that is another."""
    audit, busiest = report.audit, report.busiest_rank
    rows: list[TableRow] = []
    for rank in dict.fromkeys(rank.rank for rank in (*audit.ranks[:1], busiest)):
        budget = step_budget(audit, rank)
        if total := sum(budget.values()):
            is_busiest = rank == busiest.rank and len(audit.ranks) > 1
            label = f"rank {rank}, the busiest" if is_busiest else f"rank {rank}"
            rows.append(TableRow(label, [duration(total), ""]))
        for role, time in filter(lambda item: item[1], budget.items()):
            figures = [duration(time), f"{time / total:.0%}"]
            rows.append(TableRow(role_title(role), figures, single_bar(role, time), is_inner=True))
    lead = ""
    if audit.run.is_probed and not report.timed_steps:
        lead = "The timings below were too few or too unsteady to be judged, as on a shared GPU."
    return Section(f"Where the {period} goes", lead, Table(["", "Time", "Share"], rows))


def _traffic(audit: Audit) -> Section:
    if not (kinds := traffic.kinds(audit)):
        return Section("Communication")
    title = f"Rank {kinds[0].example.rank}, {traffic.period(kinds[0])}"
    headings = [title, "Operation", "Type", "Ranks", "Calls", "Size", "Exposed", "Hidden"]
    rows = []
    for kind in kinds:
        row, label = kind.example, kind.example.purpose
        if layers := some(fold(kind.modules), 2):
            label += f": {layers}, and the rest" if kind.has_more else f": {layers}"
        cells = [row.op or "", row.type or row.transport, str(row.group_size or "")]
        cells += [f"{round(kind.calls, 1):,g}", size(kind.bytes) if row.bits else "uncounted"]
        rows.append(TableRow(label, [*cells, *(kind.times or ("", ""))]))
    lead = (
        "A size is that of the whole tensor. Time is exposed while the GPU computes nothing, "
        "and includes waiting for other ranks."
    )
    return Section("Communication", lead, Table(headings, rows).cut(_MOST_ROWS))


def _casts(groups: list[LayerGroup], slow: Container[str], period: str) -> Section:
    rows = []
    for group in groups:
        if gain := group.gain:
            basis = "measured" if gain.measured else "estimated"
            lane = [Segment("gemm", gain.gemm_us, "GEMMs"), _cast_segment(gain.quantize_us)]
            bar = Bar([lane], tick=Segment(f"tick {basis}", gain.bf16_us, f"BF16, {basis}"))
            rows.append(_layer_row(group, bar, gain.text, slow))
    lead = f"One layer's quantized passes in one {period}, and its speedup with casts counted."
    table = _layer_table(["GEMMs", "Casts", "BF16", "Speedup"], rows)
    return Section("Quantization against GEMM time", lead, table)


def _dgrad(groups: list[LayerGroup], slow: Container[str]) -> Section:
    rows = []
    for group in groups:
        low = {ran.example.pass_: ran for ran in group.ran if is_low(ran.example.executed)}
        fprop, dgrad = low.get("fprop"), low.get("dgrad")
        if fprop and dgrad and fprop.gemm_us and dgrad.gemm_us:
            lanes = [
                [Segment("fprop", fprop.gemm_us, "Fprop"), _cast_segment(fprop.quantize_us)],
                [Segment("dgrad", dgrad.gemm_us, "Dgrad"), _cast_segment(dgrad.quantize_us)],
            ]
            rows.append(
                _layer_row(group, Bar(lanes), f"{dgrad.gemm_us / fprop.gemm_us:.2f}x", slow)
            )
    lead = "One call of each, which do the same work, and the ratio of their kernels' times."
    table = _layer_table(["Fprop", "Casts", "Dgrad", "Casts", "Ratio"], rows)
    return Section("Dgrad against Fprop", lead, table)


def _cast_segment(time: float) -> Segment:
    return Segment("quantization", time, "casts")


def _layer_row(group: LayerGroup, bar: Bar, ratio: str, slow: Container[str]) -> TableRow:
    """Gives the group's shape, the time of each segment of its bar, and their ratio."""
    gemm = next(ran.example for ran in group.ran if is_low(ran.example.executed))
    _, inputs, outputs = gemm.forward_shape
    features = f"{inputs} \N{RIGHTWARDS ARROW} {outputs}, " if inputs and outputs else ""
    times = [duration(segment.value) for segment in bar.segments]
    cells = [features + gemm.executed.upper(), *times]
    if group.modules[0] in slow:
        alert = [Tag(f"! {ratio}", "alert")]
        return TableRow(group.label, [*cells, alert], bar, urgency=1, key=["! has a finding"])
    return TableRow(group.label, [*cells, ratio], bar)


def _layer_table(headings: list[str], rows: list[TableRow]) -> Table:
    return Table(["Layer", "Shape", *headings], rows, left=(0,)).cut(_MOST_ROWS)


def _memory(audit: Audit) -> LineChart | None:
    """Plots the memory of the rank with the highest peak."""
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
    y = Axis(0, highest * _HEADROOM, lambda size: f"{size:g} GiB")
    return LineChart("GPU memory against seconds since the job started", x, y, series, bands)


def _kernels(audit: Audit, marks: Marks) -> Iterator[TableRow]:
    times: dict[tuple[str, str, Mark | None], float] = defaultdict(float)
    for gemm in audit.gemms:
        if gemm.kernel:
            times[gemm.kernel, gemm.executed, marks.of(gemm)] += gemm.total_gemm_us
    total = sum(times.values()) or 1
    longest = sorted(times.items(), key=lambda item: -item[1])[:_MOST_KERNELS]
    for (name, precision, mark), time in longest:
        tag = Tag(precision.upper(), tone(precision, mark), mark.name if mark else "")
        yield TableRow(short_kernel(name), [[tag], f"{time / total:.1%}"])


def _origin(audit: Audit) -> Iterator[Fact]:
    run = audit.run
    yield Fact("recorded", run.created)
    yield Fact("read from", run.profiler or run.source)
    yield Fact("capability", run.compute_capability)
    yield Fact("versions", ", ".join(f"{name} {number}" for name, number in run.versions.items()))
    yield Fact("settings", " ".join(f"{name}={value}" for name, value in run.settings.items()))
    for recipe in audit.recipes:
        options = ", ".join(f"{name}={value}" for name, value in recipe.options.items())
        yield Fact("recipe", f"{recipe.name}({options})", is_code=True)
    yield from (Fact("log", line.text, is_code=True) for line in audit.log_lines[:_MOST_LOG_LINES])
