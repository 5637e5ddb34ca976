"""The figures that stand beside a verdict: request, work, time and memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from fp4audit.audit.model import Audit, Rank, Recipe
from fp4audit.figures.budget import step_budget
from fp4audit.figures.ranks import step_times
from fp4audit.render import numerics, rehearsal, traffic
from fp4audit.verdict.judge import Report
from fp4audit.wording import count, duration, some

_LEAST_SHOWN_SHARE = 0.005
_MOST_RECIPES = 3


def facts(report: Report) -> Iterator[tuple[str, str]]:
    """Labels and values. A label may repeat."""
    audit, default = report.audit, report.intent.default
    if default.precision:
        yield "requested", f"{default.precision.upper()}, by {default.asked_by}"
    yield from (("recipe", _recipe(recipe)) for recipe in audit.recipes[:_MOST_RECIPES])
    if shares := report.precision_shares:
        yield "GEMM work", work(shares)
    yield from numerics.facts(report)
    if not (report.busiest_rank.shares_gpu or audit.rehearsal):
        yield from _time(audit, report.busiest_rank)
    yield from rehearsal.facts(report)
    yield from traffic.facts(audit)
    if not audit.rehearsal and (peaks := peak_memory(audit)):
        yield "memory", "peak " + ", ".join(f"{gib(size)} by {by}" for by, size in peaks.items())
    if speed := clock(audit):
        yield "clock", speed
    yield from remarks(report)


def _recipe(recipe: Recipe) -> str:
    options = [
        key if value is True else f"{key} {value}"
        for key, value in sorted(recipe.options.items(), key=lambda item: item[0] != "fp8_format")
        if value
    ]
    return ", ".join([recipe.name, *options])


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    """What was not judged, and what else the reader should know."""
    audit = report.audit
    reasons: dict[str, list[str]] = defaultdict(list)
    for rule, reason in report.unjudged.items() if audit.gemms else []:
        reasons[reason].append(rule)
    for reason, rules in reasons.items():
        yield "unjudged", f"{', '.join(rules)}: {reason}"
    yield from numerics.remarks(report)
    if any(layer.coarse for layer in audit.layers):
        yield "note", "Inside compiled regions, layers of one shape share a name: REGION.INxOUT."
    if any(rank.shares_gpu for rank in audit.ranks):
        yield "note", "Another process used the GPU, so step times and speedups are withheld."
    elif beside := {g.module for g in audit.gemms if g.overlapped and g.bf16_us and g.module}:
        layers = count(len(beside), "layer")
        yield "note", f"Communication ran beside {layers}, but not beside their BF16 references."
    yield from (("note", note.message) for note in audit.notes)


def work(shares: dict[str, float]) -> str:
    return ", ".join(f"{share:.1%} {name.upper()}" for name, share in shares.items())


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def role_title(role: str) -> str:
    return "GEMM" if role == "gemm" else role


def step_durations(audit: Audit, rank: int) -> dict[str, float]:
    """A rank's median step, "traced" and "untraced", as far as they are known."""
    times = {"traced": step_times(audit, "measured"), "untraced": step_times(audit, "untraced")}
    times = {"of computing alone": times["traced"]} if audit.rehearsal else times
    return {name: by_rank[rank] for name, by_rank in times.items() if rank in by_rank}


def peak_memory(audit: Audit) -> dict[str, int]:
    """Bytes by each meter, on the rank that needs the most."""
    peaks = {
        "NVML": [rank.nvml_peak_bytes or 0 for rank in audit.ranks],
        "torch's allocator": [rank.allocator_peak_bytes or 0 for rank in audit.ranks],
    }
    return {meter: max(sizes) for meter, sizes in peaks.items() if any(sizes)}


def clock(audit: Audit) -> str | None:
    measured = [sample for sample in audit.samples if sample.phase == "measured" and sample.sm_mhz]
    if not measured:
        return None
    mhz = statistics.median(sample.sm_mhz or 0 for sample in measured)
    throttled = some(reason for s in measured for reason in s.throttled.split(",") if reason)
    return f"{mhz:.0f} MHz" + (f", held back by {throttled}" if throttled else "")


def _time(audit: Audit, rank: Rank) -> Iterator[tuple[str, str]]:
    budget = step_budget(audit, rank.rank)
    if not (total := sum(budget.values())):
        return
    label = "step" if rank.steps else "trace"
    steps = [f"{duration(time)} {name}" for name, time in step_durations(audit, rank.rank).items()]
    of_rank = f" on rank {rank.rank}" if len(audit.ranks) > 1 else ""
    yield label, (", ".join(steps) or duration(total)) + of_rank
    parts = [
        f"{role_title(role)} {duration(time)} ({time / total:.0%})"
        for role, time in sorted(budget.items(), key=lambda item: -item[1])
        if time >= _LEAST_SHOWN_SHARE * total
    ]
    yield label, ", ".join(parts)
