"""The other ranks wait for a slow one.

A collective ends when its last rank arrives, so a slow rank shows as communication on all the
others, and as little on itself. The finding says whether that rank has more work, slower kernels
or a slower host.

Only ranks that run the same layers are compared, so a pipeline's bubbles raise no alarm. The rule
fires if a rank spends less time in exposed communication than the median of its peers, by
`min_step_share` of a step.
"""

from collections import defaultdict
from operator import attrgetter
from statistics import median, median_high, median_low

from fp4audit.audit.model import ON_HOST, Audit
from fp4audit.figures.communication import exposed_us
from fp4audit.figures.ranks import step_times
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.wording import count, duration, some, spans

RULE = "slow-rank"
NEEDS = ("peers",)
TIMED = True
_LOWER_CLOCK = 0.95


def check(case: Case) -> Results:
    audit = case.audit
    if len(audit.ranks) < 2:
        return
    if unjudged := case.lacks("timing") or case.lacks("collectives"):
        yield unjudged
        return
    waits, steps = exposed_us(audit.collectives), step_times(audit, "measured")
    stages = {layer.rank: layer.stage for layer in audit.layers if layer.stage is not None}
    alike = defaultdict(list)
    for rank in case.timed_steps.keys() & steps.keys() & waits.keys():
        layers = frozenset(map(attrgetter("module"), case.by_rank.get(rank, [])))
        alike[stages.get(rank), layers].append(rank)
    limit = case.settings.of(RULE)["min_step_share"]
    comparable = [
        peers for peers in alike.values() if len(peers) > 1 and any(map(waits.get, peers))
    ]
    if not comparable:
        yield Unjudged("needs the timed collectives of two ranks that run the same layers")
    for peers in comparable:
        usual = median_high(waits[rank] for rank in peers)
        if slow := sorted(rank for rank in peers if usual - waits[rank] >= limit * steps[rank]):
            worst = min(slow, key=waits.__getitem__)
            lost = usual - waits[worst]
            cause, fix = _cause(case, worst, [rank for rank in peers if rank not in slow], lost)
            yield Finding(
                RULE,
                f"{count(len(peers) - len(slow), 'rank')} waited for "
                f"{'ranks' if len(slow) > 1 else 'rank'} {spans(slow, 4)}",
                Where(ranks=tuple(slow)),
                cause=cause,
                evidence=(
                    f"exposed communication takes {duration(waits[worst])} on rank {worst}, and "
                    f"{duration(usual)} on its peers",
                ),
                cost=f"{duration(lost)} of a traced step of {duration(steps[worst])}",
                fix=fix,
                lost_us=lost,
            )


def _cause(case: Case, slow: int, others: list[int], lost_us: float) -> tuple[str, str]:
    audit = case.audit
    talking = exposed_us(row for row in audit.collectives if row.transport != ON_HOST)
    computing = {rank.rank: rank.step_busy_us - talking[rank.rank] for rank in audit.ranks}
    usual = median_low(computing[rank] for rank in others)
    if computing[slow] - usual < lost_us / 2:
        return (
            f"rank {slow}'s GPU waits for its host; its kernels are no slower than its peers'",
            f"look at rank {slow}'s data loading, logging and CPU binding",
        )
    times = f"compute for {duration(computing[slow])}, its peers' for {duration(usual)}"
    work, usual_work = (
        sum(gemm.calls * (gemm.flops or 0) for gemm in case.by_rank.get(rank, []))
        for rank in (slow, min(others, key=lambda rank: abs(computing[rank] - usual)))
    )
    if usual_work and (work / usual_work - 1) * usual >= lost_us / 2:
        return (
            f"rank {slow} has {work / usual_work:.2f}x its peers' GEMM work: its kernels {times}",
            "balance the tokens between ranks or experts",
        )
    return (
        f"rank {slow}'s kernels {times}{_lower_clock(audit, slow, set(others))}",
        f"check rank {slow}'s clock, power and cooling, and that it runs its peers' precision",
    )


def _lower_clock(audit: Audit, slow: int, others: set[int]) -> str:
    """Words a slow rank's clock, if it is below its peers'. A power cap alone explains nothing."""
    samples = [s for s in audit.samples if s.phase == "measured"]
    own, usual = (
        median([s.sm_mhz for s in samples if s.rank in ranks and s.sm_mhz] or [0])
        for ranks in ({slow}, others)
    )
    if not 0 < own < _LOWER_CLOCK * usual:
        return ""
    reasons = some(r for s in samples if s.rank == slow for r in s.throttled.split(",") if r)
    held = f", held back by {reasons}" if reasons else ""
    return f"; its clock is {own:.0f} MHz to their {usual:.0f}{held}"
