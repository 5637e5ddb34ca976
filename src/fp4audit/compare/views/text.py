"""A comparison for the terminal: findings, the waterfall, kernels, layers, memory and loss."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TextIO

from rich.console import Console

from fp4audit.compare import numbers
from fp4audit.compare.results import Comparison, KernelChange, Memory, Side
from fp4audit.render import terminal
from fp4audit.render.columns import bar, print_heading, print_table
from fp4audit.render.commands import differing
from fp4audit.render.summary import constructed_notice, tally
from fp4audit.wording import count, duration, fold, some

_MOST_LAYER_ROWS = 16
_MOST_KERNEL_ROWS, _LONGEST_KERNEL = 6, 38
_MOST_LOSSES = 6
_MIB = 2**20


def write(comparison: Comparison, out: TextIO) -> None:
    console = terminal.make_console(out)
    base, candidate = comparison.base, comparison.candidate
    first, second = differing(base.command, candidate.command)
    sides = [("base", _describe(base, first)), ("candidate", _describe(candidate, second))]
    terminal.print_rows(console, sides, indent=0)
    console.print()
    for warning in comparison.warnings:
        console.print(
            terminal.plain("warning", terminal.SEVERITY_STYLES["warning"])
            + terminal.plain(f": {warning}")
        )
    if comparison.warnings:
        console.print()
    for finding in comparison.findings:
        terminal.print_finding(console, finding)
        console.print()
    terminal.print_gaps(console, comparison.gaps)
    _print_waterfall(console, comparison)
    _print_kernels(console, comparison.kernels)
    _print_layers(console, comparison)
    _print_losses(console, comparison.base.losses, comparison.candidate.losses)
    if figures := numbers.table(base, candidate):
        print_heading(console, "numbers", "of the linear layers; errors are against exact products")
        print_table(console, ("", "Base", "Candidate"), figures)
        console.print()
    notes = filter(None, [*comparison.notes, numbers.absent(base, candidate)])
    rows = [*_memory_rows(comparison.memory), *(("note", note) for note in notes)]
    if rows:
        terminal.print_rows(console, rows, indent=0)
        console.print()
    terminal.print_verdict(console, comparison.verdict, _reason(comparison))


def _describe(side: Side, command: str | None) -> str:
    work = ", ".join(f"{share:.0%} {name.upper()}" for name, share in side.work_shares.items())
    parts = (side.name, command, side.gpu, work, constructed_notice(side.constructed))
    return " | ".join(filter(None, parts))


def _print_waterfall(console: Console, comparison: Comparison) -> None:
    parts, base_us = comparison.waterfall, comparison.base.step_us
    if not (parts and base_us):
        return
    levels = list(accumulate((part.change_us for part in parts), initial=base_us))
    top = max(levels)
    rows = []
    for part, before, after in zip(parts, levels, levels[1:], strict=False):
        so_far = f"{part.speedup_so_far:.2f}x" if part.speedup_so_far else ""
        moved = bar(console, after / top, start=before / top) if part.change_us else ""
        rows.append((part.title, *_times(part.base_us, part.candidate_us), so_far, moved))
        rows += [(f"  {p.title}", *_times(p.base_us, p.candidate_us), "", "") for p in part.parts]
    speedup = f"{comparison.speedup:.2f}x" if comparison.speedup else ""
    whole = (*_times(base_us, levels[-1]), speedup)
    rows.append(("step", *whole, bar(console, levels[-1] / top)))
    print_heading(console, "where the speedup went", "each speedup includes the rows above it")
    print_table(console, ("ms", "Base", "Candidate", "Change", "Speedup", ""), rows, left=(0, 5))
    console.print()


def _times(base_us: float, candidate_us: float) -> tuple[str, str, str]:
    change_us = candidate_us - base_us
    return f"{base_us / 1000:.2f}", f"{candidate_us / 1000:.2f}", f"{change_us / 1000:+.2f}"


def _print_kernels(console: Console, changes: list[KernelChange]) -> None:
    if not changes:
        return
    rows = [
        (_clipped(each.name), each.role, each.change, *_times(each.base_us, each.candidate_us))
        for each in changes[:_MOST_KERNEL_ROWS]
    ]
    print_heading(console, "kernels that changed", "ms in one step, without GEMMs")
    headings = ("", "Role", "", "Base", "Candidate", "Change")
    print_table(console, headings, rows + _more(len(changes) - len(rows)), (0, 1, 2))
    console.print()


def _clipped(name: str) -> str:
    return name if len(name) <= _LONGEST_KERNEL else name[: _LONGEST_KERNEL - 3] + "..."


def _more(hidden: int) -> list[tuple[str]]:
    return [(f"and {count(hidden, 'row')} more in --format json",)] if hidden else []


def _print_layers(console: Console, comparison: Comparison) -> None:
    changes = comparison.layers
    if not changes:
        return
    rows = [
        (
            some(fold(change.modules), 2),
            f"{change.base} -> {change.candidate}" if change.changed_precision else change.base,
            *_times(change.base_us, change.candidate_us)[:2],
            f"{change.speedup:.2f}x" if change.speedup else "",
        )
        for change in changes[:_MOST_LAYER_ROWS]
    ]
    more = _more(len(changes) - len(rows))
    print_heading(console, "layers that changed", "ms in one step, with casts")
    print_table(console, ("", "Precision", "Base", "Candidate", "Speedup"), rows + more, (0, 1))
    console.print()


def _print_losses(console: Console, base: dict[int, float], candidate: dict[int, float]) -> None:
    steps = sorted(base.keys() | candidate.keys())
    if not steps:
        return
    shown = min(len(steps), _MOST_LOSSES)
    steps = [steps[round(i * (len(steps) - 1) / max(shown - 1, 1))] for i in range(shown)]
    rows = [
        (label, *(f"{losses[step]:#.4g}" if step in losses else "-" for step in steps))
        for label, losses in (("base", base), ("candidate", candidate))
    ]
    print_heading(console, "loss", "a sanity check; so few steps say nothing of convergence")
    print_table(console, ("step", *map(str, steps)), rows)
    console.print()


def _memory_rows(memory: Memory) -> Iterator[tuple[str, str]]:
    for peak in memory.peaks:
        both = f"{peak.base_bytes / _MIB:,.0f} -> {peak.candidate_bytes / _MIB:,.0f} MiB"
        yield "memory", f"{peak.meter} peak {both} ({_growth(peak.saved_bytes)})"
    if memory.predicted_bytes is not None and memory.peaks:
        yield (
            "memory",
            f"the formats predict {_growth(memory.predicted_bytes)} MiB: "
            f"{_growth(memory.weights_saved_bytes or 0)} in weights and their copies, "
            f"{_growth(memory.inputs_saved_bytes or 0)} in saved inputs",
        )


def _growth(saved_bytes: int) -> str:
    return f"{round(-saved_bytes / _MIB):+,}"


def _reason(comparison: Comparison) -> str:
    parts = tally(comparison.findings, bool(comparison.gaps))
    base_us, candidate_us = comparison.base.step_us, comparison.candidate.step_us
    if base_us and candidate_us:
        step = f"{duration(base_us)} -> {duration(candidate_us)}"
        speedup = f", {comparison.speedup:.2f}x" if comparison.speedup else ""
        parts.insert(0, f"a step went {step}{speedup}")
    if comparison.unequal_work:
        parts.append("the runs do unequal work")
    elif comparison.warnings:
        parts.append("but the runs may not be comparable")
    return ", ".join(parts)
