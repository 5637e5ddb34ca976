"""The figures that stand beside a verdict: request, work, time and memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from fp4audit.audit.model import OPERANDS, Audit, Rank, Recipe
from fp4audit.figures.budget import step_budget
from fp4audit.figures.ranks import step_spreads, step_times
from fp4audit.precision import is_low
from fp4audit.render import rehearsal, traffic
from fp4audit.render.document import MINOR, Fact
from fp4audit.verdict.idle import Idle
from fp4audit.verdict.judge import Report
from fp4audit.wording import count, duration, give_or_take, some

_LEAST_SHOWN_SHARE = 0.005
_LEAST_SPLIT_IDLE_SHARE = 0.05
_MOST_RECIPES = 3


def facts(report: Report) -> Iterator[Fact]:
    audit, default = report.audit, report.intent.default
    if default.precision:
        name = default.precision.upper()
        yield Fact("requested", f"{name}, by {default.asked_by}", figure=name)
    yield from (Fact("recipe", _recipe(recipe)) for recipe in audit.recipes[:_MOST_RECIPES])
    if shares := report.precision_shares:
        yield Fact("GEMM work", work(shares), figure=_share_as_requested(shares, default.precision))
    yield from _worst_errors(report)
    if not (report.busiest_rank.shares_gpu or audit.rehearsal):
        yield from _time(audit, report.busiest_rank)
        yield from _idle(report, report.busiest_rank)
    yield from (Fact("rehearsal", line) for line in rehearsal.lines(report))
    yield from traffic.facts(audit)
    if not audit.rehearsal and (peaks := _peak_memory(audit)):
        by_meter = ", ".join(f"{gib(size)} by {meter}" for meter, size in peaks.items())
        yield Fact("memory", f"peak {by_meter}", MINOR, figure=gib(max(peaks.values())))
    yield Fact("clock", _clock(audit), MINOR)
    yield from (Fact("unjudged", line) for line in _unjudged(report))
    if report.stack.has_compiled_casts and report.timed_steps:
        yield Fact("note", "Compiled layers share their casts, so no single one has a speedup.")
    yield from (Fact("note", line) for line in _notes(audit))


def _share_as_requested(shares: dict[str, float], requested: str | None) -> str:
    if requested and requested in shares:
        return f"{shares[requested]:.1%} {requested.upper()}"
    return f"{sum(share for name, share in shares.items() if is_low(name)):.1%} low"


def _worst_errors(report: Report) -> Iterator[Fact]:
    for name in OPERANDS:
        if rows := [row for row in report.diagnosis.judged if row.pass_ == name]:
            row = max(rows, key=lambda row: row.error or 0)
            figures = f"{row.error:.3f} (its recipe gives {row.recipe_error or 0:.3f})"
            yield Fact("numbers", f"worst {name.title()} error {figures} in {row.module}")


def _recipe(recipe: Recipe) -> str:
    options = [
        key if value is True else f"{key} {value}"
        for key, value in sorted(recipe.options.items(), key=lambda item: item[0] != "fp8_format")
        # Under NVFP4 that is only the format of its scales.
        if value and (key, recipe.precision) != ("fp8_format", "nvfp4")
    ]
    return ", ".join([recipe.name, *options])


def _unjudged(report: Report) -> Iterator[str]:
    """Names the rules that were not judged, and numbers too few for a gap to tell of them."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for rule, reason in report.unjudged.items() if report.audit.gemms else []:
        reasons[reason].append(rule)
    for reason, rules in reasons.items():
        yield f"{', '.join(rules)}: {reason}"
    if report.coverage.share and not report.numbers_gaps:
        for obstacle in report.coverage.obstacles:
            yield f"the numbers {report.coverage.describe(obstacle)}; {obstacle.fix}"


def _notes(audit: Audit) -> Iterator[str]:
    if any(layer.coarse for layer in audit.layers):
        yield "Inside compiled regions, layers of one shape share a name: REGION.INxOUT."
    if any(rank.shares_gpu for rank in audit.ranks):
        yield "Another process used the GPU, so step times and speedups are withheld."
    elif beside := {g.module for g in audit.gemms if g.overlapped and g.bf16_us and g.module}:
        layers = count(len(beside), "layer")
        yield f"Communication ran beside {layers}, but not beside their BF16 references."
    yield from (note.message for note in audit.notes)


def work(shares: dict[str, float]) -> str:
    return ", ".join(f"{share:.1%} {name.upper()}" for name, share in shares.items())


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def role_title(role: str) -> str:
    return "GEMM" if role == "gemm" else role


def _peak_memory(audit: Audit) -> dict[str, int]:
    """Bytes by each meter, on the rank that needs the most."""
    peaks = {
        "NVML": [rank.nvml_peak_bytes or 0 for rank in audit.ranks],
        "torch's allocator": [rank.allocator_peak_bytes or 0 for rank in audit.ranks],
    }
    return {meter: max(sizes) for meter, sizes in peaks.items() if any(sizes)}


def _clock(audit: Audit) -> str | None:
    measured = [sample for sample in audit.samples if sample.phase == "measured" and sample.sm_mhz]
    if not measured:
        return None
    mhz = statistics.median(sample.sm_mhz or 0 for sample in measured)
    throttled = some(reason for s in measured for reason in s.throttled.split(",") if reason)
    return f"{mhz:.0f} MHz" + (f", held back by {throttled}" if throttled else "")


def _time(audit: Audit, rank: Rank) -> Iterator[Fact]:
    budget = step_budget(audit, rank.rank)
    if not (total := sum(budget.values())):
        return
    label = "step" if rank.steps else "trace"
    steps = {}
    for name, phase in (("traced", "measured"), ("untraced", "untraced")):
        if (median := step_times(audit, phase).get(rank.rank)) is not None:
            steps[name] = give_or_take(duration(median), step_spreads(audit, phase).get(rank.rank))
    text = ", ".join(f"{time} {name}" for name, time in steps.items()) or duration(total)
    of_rank = f" on rank {rank.rank}" if len(audit.ranks) > 1 else ""
    yield Fact(label, text + of_rank, figure=steps.get("untraced") or steps.get("traced", ""))
    parts = [
        f"{role_title(role)} {duration(time)} ({time / total:.0%})"
        for role, time in sorted(budget.items(), key=lambda item: -item[1])
        if time >= _LEAST_SHOWN_SHARE * total
    ]
    yield Fact(label, ", ".join(parts))


def _idle(report: Report, rank: Rank) -> Iterator[Fact]:
    idle = Idle(report, rank.rank)
    if idle.causes and report.paces[rank.rank].idle_share >= _LEAST_SPLIT_IDLE_SHARE:
        yield Fact("idle", idle.split)
