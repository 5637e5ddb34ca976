"""Describes a comparison: findings, the waterfall, kernels, layers, loss, gradients and memory."""

import math
from collections.abc import Iterator

from fp4audit.compare import numbers
from fp4audit.compare.results import Comparison, Gradients, KernelChange, LayerChange, Memory, Side
from fp4audit.render.commands import differing
from fp4audit.render.document import (
    Bar,
    Document,
    Fact,
    Notice,
    Section,
    Segment,
    Table,
    TableRow,
    Tag,
    single_bar,
)
from fp4audit.render.facts import work
from fp4audit.render.html.charts import Axis, LineChart, Series
from fp4audit.render.summary import constructed_notice, notices, tally
from fp4audit.wording import duration, fold, give_or_take, ratio, some, spans

_MOST_ROWS, _MOST_LOSSES = 40, 6
_MIB = 2**20
_SIDES = ("Base", "Candidate")


def describe(comparison: Comparison) -> Document:
    base, candidate = comparison.base, comparison.candidate
    sides = {"base": base, "candidate": candidate}
    constructed = (
        f"{role}: {side.constructed}" for role, side in sides.items() if side.constructed
    )
    errors = [TableRow(label, both) for label, *both in numbers.table(base, candidate)]
    notes = [*comparison.notes, numbers.absent(comparison)]
    return Document(
        "fp4audit compare",
        [f"{base.name} -> {candidate.name}"],
        comparison.verdict,
        _reason(comparison),
        [
            Section("The runs", facts=list(_runs(sides)), has_heading=False),
            _waterfall(comparison),
            _kernels(comparison.kernels),
            _layers(comparison.layers),
            _losses(sides),
            _gradients(comparison.gradients),
            Section(
                "Numbers",
                "Of the linear layers; errors are against exact products.",
                Table(("", *_SIDES), errors),
            ),
            _memory(comparison.memory),
            Section("Notes", facts=[Fact("note", note) for note in notes], has_heading=False),
        ],
        [
            *(Notice("warning", warning) for warning in comparison.warnings),
            *notices(comparison.findings, comparison.gaps, has_ranks=False),
        ],
        list(_tiles(comparison, sides)),
        constructed_notice("; ".join(constructed)),
    )


def _reason(comparison: Comparison) -> str:
    parts = tally(comparison.findings, bool(comparison.gaps))
    base, candidate = comparison.base, comparison.candidate
    if base.step_us and candidate.step_us:
        speedup = f", {_speedup(comparison)}" if comparison.speedup else ""
        parts.insert(0, f"a step went {_step(base)} -> {_step(candidate)}{speedup}")
    if comparison.unequal_work:
        parts.append("the runs do unequal work")
    elif comparison.warnings:
        parts.append("but the runs may not be comparable")
    return ", ".join(parts)


def _step(side: Side) -> str:
    return give_or_take(duration(side.step_us), side.step_spread) if side.step_us else "not timed"


def _speedup(comparison: Comparison) -> str:
    return give_or_take(ratio(comparison.speedup), comparison.spread)


def _tiles(comparison: Comparison, sides: dict[str, Side]) -> Iterator[Fact]:
    for role, side in sides.items():
        yield Fact(f"the {role}'s step", work(side.work_shares), figure=_step(side))
    if comparison.speedup:
        limit = comparison.max_slowdown
        gate = "of the whole step" if limit is None else f"may be {limit:g}% slower at most"
        yield Fact("speedup", gate, figure=_speedup(comparison))
    if (error := comparison.gradients.median_error) is not None:
        yield Fact("gradient error", "of the median layer", figure=f"{error:.2f}")
    for peak in comparison.memory.peaks[:1]:
        yield Fact("peak memory", f"by {peak.meter}", figure=f"{_growth(peak.saved_bytes)} MiB")


def _runs(sides: dict[str, Side]) -> Iterator[Fact]:
    commands = differing(*(side.command for side in sides.values()))
    for (role, side), command in zip(sides.items(), commands, strict=True):
        rest = (side.gpu, work(side.work_shares))
        short, full = (" | ".join(filter(None, (each, *rest))) for each in (command, side.command))
        yield Fact(role, short, in_full=full)


def _waterfall(comparison: Comparison) -> Section:
    rows = []
    level = base_us = sum(part.base_us for part in comparison.waterfall)
    for part in comparison.waterfall:
        colour = "lost" if part.change_us > 0 else "gained"
        start, level = min(level, level + part.change_us), level + part.change_us
        cells = (*_times(part.base_us, part.candidate_us), ratio(part.speedup_so_far))
        bar = single_bar(colour, abs(part.change_us), f"time {colour}", start)
        rows.append(TableRow(part.title, cells, bar))
        for each in part.parts:
            rows.append(
                TableRow(each.title, (*_times(each.base_us, each.candidate_us), ""), is_inner=True)
            )
    if rows:
        cells = (*_times(base_us, level), ratio(comparison.speedup))
        rows.append(TableRow("step", cells, single_bar("candidate", level, "the candidate's step")))
    table = Table(("ms", *_SIDES, "Change", "Speedup"), rows)
    return Section("Where the speedup went", "Each speedup includes the rows above it.", table)


def _kernels(changes: list[KernelChange]) -> Section:
    rows = []
    for each in changes:
        times = each.base_us, each.candidate_us
        rows.append(TableRow(each.name, (each.role, each.change, *_times(*times)), _pair(*times)))
    table = Table(("ms", "Role", "", *_SIDES, "Change"), rows, left=(0, 1), terminal_rows=6)
    return Section("Kernels that changed", "In one step, without GEMMs.", table.cut(_MOST_ROWS))


def _layers(changes: list[LayerChange]) -> Section:
    rows = []
    for each in changes:
        times = each.base_us, each.candidate_us
        precision = f"{each.base} -> {each.candidate}" if each.changed_precision else each.base
        cells = (precision, *_times(*times)[:2], ratio(each.speedup))
        rows.append(TableRow(some(fold(each.modules), 2), cells, _pair(*times)))
    table = Table(("ms", "Precision", *_SIDES, "Speedup"), rows, left=(0,), terminal_rows=16)
    casts = "with casts" if all(x.with_casts for x in changes) else "without their shared casts"
    return Section("Layers that changed", f"In one step, {casts}.", table.cut(_MOST_ROWS))


def _losses(sides: dict[str, Side]) -> Section:
    every = sorted({step for side in sides.values() for step in side.losses})
    shown = min(len(every), _MOST_LOSSES)
    steps = [every[round(i * (len(every) - 1) / max(shown - 1, 1))] for i in range(shown)]
    rows, facts = [], []
    for role, side in sides.items():
        losses = side.losses
        rows.append(TableRow(role, [f"{losses[n]:#.4g}" if n in losses else "-" for n in steps]))
        if broken := [step for step, loss in losses.items() if not math.isfinite(loss)]:
            facts.append(Fact(role, f"not finite in step {spans(broken)}"))
    table = Table(("step", *map(str, steps)), rows) if steps else None
    lead = "A few steps can show a broken run, but not convergence."
    return Section("Loss", lead, table, facts, _loss_chart(sides))


def _loss_chart(sides: dict[str, Side]) -> LineChart | None:
    series = [
        Series(role, stroke, sorted(p for p in side.losses.items() if math.isfinite(p[1])))
        for (role, side), stroke in zip(sides.items(), ("dashed", "solid"), strict=True)
    ]
    if any(len(each.points) < 2 for each in series):
        return None
    steps, losses = zip(*(point for each in series for point in each.points), strict=True)
    margin = 0.1 * (max(losses) - min(losses))
    x = Axis(min(steps), max(steps), lambda step: f"step {step:g}", finest_step=1)
    y = Axis(min(losses) - margin, max(losses) + margin, lambda loss: f"{loss:.5g}")
    return LineChart("Loss against step", x, y, series)


def _gradients(gradients: Gradients) -> Section:
    rows = []
    for each in sorted(gradients.layers, key=lambda each: (not each.stands_out, -each.error)):
        mark = [Tag("stands out", "fault")] if each.stands_out else []
        cells = (f"{each.error:.3f}", f"{each.gain:.3f}", mark)
        rows.append(TableRow(each.module, cells, single_bar("candidate", each.error)))
    if not rows:
        return Section("Gradients")
    table = Table(("", "Error", "Gain", ""), rows, left=(2,), terminal_rows=6, full_bar=1)
    table.note = f"the median error is {gradients.median_error:.3f}"
    factor = gradients.common_factor
    common = f"all are {factor:.3g} times the base's, as by clipping or loss scaling; "
    facts = [
        Fact("scale", None if factor == 1 else f"{common}the figures are without that"),
        Fact("left out", some(fold(gradients.left_out))),
        Fact("not later", gradients.why_not),
    ]
    lead = f"Against the base's in step {gradients.step}, on the same weights and data."
    return Section("Gradients", lead, table.cut(_MOST_ROWS), facts)


def _memory(memory: Memory) -> Section:
    rows = []
    for peak in memory.peaks:
        sizes = peak.base_bytes, peak.candidate_bytes
        cells = (*(f"{size / _MIB:,.0f}" for size in sizes), _growth(peak.saved_bytes))
        rows.append(TableRow(peak.meter, cells, _pair(*sizes)))
    table = Table(("MiB", *_SIDES, "Change"), rows)
    if memory.predicted_bytes is not None:
        table.note = (
            f"the formats predict {_growth(memory.predicted_bytes)} MiB: "
            f"{_growth(memory.weights_saved_bytes or 0)} in weights and their copies, "
            f"{_growth(memory.inputs_saved_bytes or 0)} in saved inputs"
        )
    return Section("Peak memory", table=table)


def _pair(base: float, candidate: float) -> Bar:
    return Bar([[Segment("base", base, "base")], [Segment("candidate", candidate, "candidate")]])


def _times(base_us: float, candidate_us: float) -> tuple[str, str, str]:
    change_us = candidate_us - base_us
    return f"{base_us / 1000:.2f}", f"{candidate_us / 1000:.2f}", f"{change_us / 1000:+.2f}"


def _growth(saved_bytes: int) -> str:
    return f"{round(-saved_bytes / _MIB):+,}"
