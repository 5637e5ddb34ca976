"""Tells where a longer step may be the machine's doing rather than the job's."""

from fp4audit.compare.runs import View
from fp4audit.figures.idle import idle_causes

# On a machine with neighbours, one job's step has differed by 1.9 times from one run to the next.
_MOST_DIFFERENCE = 2.5


def step_on_a_faster_host(base: View, candidate: View) -> float | None:
    """The least that the candidate's step might take. None if the job shows why it is longer."""
    waits_for = _longest_wait(candidate)
    if not (candidate.step_us and waits_for and _launches(candidate) <= _launches(base)):
        return None
    if waits_for[0] != "launches" and waits_for != _longest_wait(base):
        return None
    return max(candidate.rank.step_busy_us, candidate.step_us / _MOST_DIFFERENCE)


def _longest_wait(run: View) -> tuple[str, str | None] | None:
    """The cause and line of the GPU's longest idle time, where the audit has them."""
    idle_us = max((run.step_us or 0) - run.rank.step_busy_us, 0)
    causes = idle_causes(run.audit, run.rank.rank, idle_us)
    return next(((x.cause, x.source) for x in causes if x.cause != "unexplained"), None)


def _launches(run: View) -> int:
    """In a step."""
    return round(sum(x.calls for x in run.audit.kernels if x.rank == run.rank.rank) / run.steps)
