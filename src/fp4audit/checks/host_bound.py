"""The GPU waits for the host, so faster GEMMs cannot shorten the step.

Quantization adds kernel launches, so a step that is bound by the host gets slower in low precision.

The rule fires if no kernel runs during `max_idle_share` of a step. The kernels' time comes from the
trace and the step's from the untraced steps after it, because tracing slows the host. Time
spent waiting for other ranks, in a communication kernel or in a blocking collective of the CPU, is
not idle. So a pipeline's bubbles and a slow peer are not blamed on this rank's host.

The cause is the largest part of the idle time in the traced steps: data loading, synchronizations,
launches, the optimizer's host work or garbage collection. Any other long pause of the host, such as
a plain generator's, is given with its line and no guess at its purpose. A run that was recorded
without looks at its host has no such split.
"""

from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.verdict.idle import Idle
from fp4audit.wording import duration

RULE = "host-bound"
NEEDS = ("peers", "timing")
TIMED = True


def check(case: Case) -> Results:
    paces = case.paces
    timed = [r for r in case.audit.ranks if r.rank in paces and r.rank in case.timed_steps]
    if not timed:
        yield Unjudged("needs the untraced steps that `check` times after the measured ones")
    elif waiting := [rank for rank in timed if paces[rank.rank].is_host_bound]:
        worst = max(waiting, key=lambda rank: paces[rank.rank].idle_share)
        pace, idle = paces[worst.rank], Idle(case, worst.rank)
        source = idle.causes[0].source if idle.causes else None
        launches = sum(kernel.calls for kernel in case.audit.kernels if kernel.rank == worst.rank)
        yield Finding(
            RULE,
            f"the GPU is idle for {pace.idle_share:.0%} of a step",
            Where(ranks=tuple(rank.rank for rank in waiting), source=source),
            cause=idle.words["text"],
            evidence=(
                f"{launches // worst.steps:,} kernels take {duration(worst.step_busy_us)} of an "
                f"untraced step of {duration(pace.step_us)}",
                *([f"idle: {idle.split}"] if idle.causes else []),
            ),
            fix=idle.words["fix"],
            lost_us=pace.idle_us,
        )
