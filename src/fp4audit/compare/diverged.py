"""In `compare`: the candidate's loss has left the base's.

Two runs with the same seed and data start at about the same loss, and a sound recipe keeps them
close for the few steps of an audit. The rule fires where the candidate's last loss is not finite
and the base's is, or where its last three lie above the base's by over `max_excess` of the loss at
which both began. Runs whose first losses differ by over `max_start_difference` are not judged, nor
are finite losses of runs that do unequal work.

Staying close for a dozen steps says nothing of convergence.
"""

import math
import shlex
import statistics

from fp4audit.compare.results import Comparison
from fp4audit.verdict.finding import Finding, Results, Unjudged

RULE = "diverged"
_LAST_STEPS = 3


def check(result: Comparison) -> Results:
    base, candidate, limits = result.base, result.candidate, result.settings.of(RULE)
    steps = sorted(
        s for s in base.losses.keys() & candidate.losses.keys() if math.isfinite(base.losses[s])
    )
    if not steps:
        return
    start, first, end = base.losses[steps[0]], candidate.losses[steps[0]], steps[-1]
    excess = statistics.fmean(
        candidate.losses[step] - base.losses[step] for step in steps[-_LAST_STEPS:]
    )
    if math.isfinite(candidate.losses[end]):
        if result.unequal_work:
            yield Unjudged("The runs do unequal work, so divergence is not judged.")
            return
        if abs(first - start) > limits["max_start_difference"] * abs(start):
            yield Unjudged("The runs start at different losses, so divergence is not judged.")
            return
        if not excess > limits["max_excess"] * abs(start):
            return
    both = f"{candidate.losses[end]:#.4g}, where the base's is {base.losses[end]:#.4g}"
    yield Finding(
        RULE,
        f"the candidate's loss in step {end} is {both}",
        evidence=(f"in step {steps[0]} they were {first:#.4g} and {start:#.4g}",),
        fix=f"`fp4audit report {shlex.quote(candidate.name)}` names any layer with wrong numbers",
    )
