"""The largest things that keep a step from gaining more."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fp4audit.figures.budget import KernelTime
from fp4audit.figures.communication import exposed_us
from fp4audit.figures.fallback_cost import lost_time
from fp4audit.figures.whole_step import WholeStep
from fp4audit.kernels.families import kernel_family
from fp4audit.precision import is_low
from fp4audit.verdict.idle import Idle
from fp4audit.verdict.judge import Report
from fp4audit.wording import fold, some

_MOST, _LEAST_STEP_SHARE = 3, 0.01
# An overhead can go altogether. Work that the model needs can only get faster, so it counts half.
_NEEDED_WORK = ("attention", "high-precision", "optimizer", "other")
_TITLES = {
    "attention": "in attention",
    "communication": "waiting for communication",
    "optimizer": "in the optimizer",
}
# The findings whose fix is the better one, if they are more than notes.
_RULES = {
    "casts": ("repeated-weight-cast", "quantization-dominated", "unfused-quantization"),
    "fallback": ("precision-fallback",),
    "attention": ("attention-fallback",),
    "communication": ("slow-rank", "high-precision-communication"),
}


class Holdback(NamedTuple):
    key: str
    us: float
    what: str  # follows the time
    fix: str


def holdbacks(report: Report, step: WholeStep) -> list[Holdback]:
    """Finds the largest things that hold a step back, the longest first."""
    parts = [
        part for part in _parts(report, step) if part[1] >= _LEAST_STEP_SHARE * step.pace.step_us
    ]
    parts.sort(key=lambda part: -part[1] / (2 if part[0] in _NEEDED_WORK else 1))
    found = (Holdback(key, us, what, _fix(report, key)) for key, us, what in parts[:_MOST])
    return sorted(found, key=lambda holdback: -holdback.us)


def _parts(report: Report, step: WholeStep) -> Iterator[tuple[str, float, str]]:
    groups: dict[str, list[KernelTime]] = defaultdict(list)
    for each in step.kernels:
        groups["optimizer-casts" if each.is_cast_in_optimizer else each.role].append(each)
    times = {key: sum(each.us for each in kernels) for key, kernels in groups.items()}
    # The pace counts a wait in a collective of the CPU as busy.
    blocked_us = step.pace.busy_us - step.rank.step_busy_us
    stages = (row for row in report.audit.collectives if row.purpose == "pipeline")
    bubbles_us = exposed_us(stages)[step.rank.rank]
    times["communication"] = (
        times.get("communication", 0.0) + blocked_us - step.scales_us - bubbles_us
    )
    yield "pipeline", bubbles_us, "in the pipeline's bubbles and transfers"
    yield "scale-reductions", step.scales_us, "waiting for other ranks' amaxes and scales"
    in_optimizer_us = times.get("optimizer-casts", 0.0)
    if in_optimizer_us:
        name = _largest(groups["optimizer-casts"])
        yield "optimizer-casts", in_optimizer_us, f"of casts in the optimizer ({name})"
    has_fused = step.casts_us.low < step.casts_us.high
    words = "of casts and work fused with them" if has_fused else "of casts"
    yield "casts", times.get("quantization", 0.0), words
    launches_us = step.launches_us.expected
    is_material = launches_us >= _LEAST_STEP_SHARE * step.pace.step_us
    share = (
        f", about {launches_us / step.pace.idle_us:.0%} of it launching casts"
        if is_material
        else ""
    )
    if not (idle := Idle(report, step.rank.rank)).is_of_launches:
        share = f", {idle.largest}"
    yield "idle", step.pace.idle_us, f"idle{share}"
    yield from ((key, times[key], title) for key, title in _TITLES.items() if key in times)
    if "other" in times:
        yield "other", times["other"], f"in other kernels (most in {_largest(groups['other'])})"
    yield from _high_gemms(report, step)


def _high_gemms(report: Report, step: WholeStep) -> Iterator[tuple[str, float, str]]:
    rank, departures = step.rank, report.intent.departures
    fallbacks = [gemm for gemm in departures.fallbacks if gemm.rank == rank.rank]
    lost_us = 0.0
    for requested in {report.intent.of(gemm).precision or "" for gemm in fallbacks}:
        alike = [gemm for gemm in fallbacks if report.intent.of(gemm).precision == requested]
        lost_us += lost_time(report.audit, alike, requested, rank.steps)[0]
    yield "fallback", lost_us, "lost to GEMMs above their requested precision"
    exempt = [g for g in departures.exempt if g.rank == rank.rank and not is_low(g.executed)]
    exempt.sort(key=lambda gemm: -gemm.total_gemm_us)
    layers = some(fold(gemm.module or "" for gemm in exempt), 1)
    time_us = sum(gemm.total_gemm_us for gemm in exempt) / rank.steps
    yield "high-precision", time_us, f"in GEMMs that are high by design ({layers})"


def _largest(kernels: list[KernelTime]) -> str:
    times: dict[str, float] = defaultdict(float)
    for each in kernels:
        times[kernel_family(each.kernel.name)] += each.us
    return max(times, key=times.__getitem__)


def _fix(report: Report, key: str) -> str:
    """The fix of a finding on this part of the step, or else the general advice."""
    if key == "idle":
        return Idle(report, report.busiest_rank.rank).words["brief_fix"]
    findings = [f for f in report.findings if f.severity != "note"]
    if key == "casts":  # those outside the layers name none
        findings = [f for f in findings if f.where.modules]
    fixes = (
        f.brief_fix or f.fix for rule in _RULES.get(key, ()) for f in findings if f.rule == rule
    )
    return next(filter(None, fixes), report.stack.words(_topic(report, key))["brief_fix"])


def _topic(report: Report, key: str) -> str:
    stack = report.stack
    if key == "casts" and stack.has_eager_casts:
        return "eager-casts"
    calls = report.audit.attention
    if key == "attention" and calls and not any(call.fp8 or call.requested for call in calls):
        return "unquantized-attention"
    return key if key in ("optimizer-casts", "scale-reductions") else f"held-back-by-{key}"
