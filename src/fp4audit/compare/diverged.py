"""In `compare`: the candidate's loss has left the base's, or does not fall with it.

Two runs with the same seed and data start at about the same loss, and a sound recipe keeps them
close for the few steps of an audit. The rule fires where the candidate's last loss is not finite
and the base's is. It also fires where its last three losses lie above the base's, beyond any lead
that the base began with, by more than each of these:

- `max_lag_share` of what the base's loss has fallen, so that a run which does not learn is found;
- `max_excess` of the loss at which the base began;
- five times the noise from step to step.

Runs whose first losses differ by over `max_start_difference` are not judged, nor are finite losses
of runs that do unequal work. Where the base barely learns, as early in a warm-up, a candidate that
does not learn looks the same. Staying close for a dozen steps says nothing of convergence.
"""

import math
import shlex
import statistics
from itertools import pairwise, takewhile

from fp4audit.compare.results import Comparison
from fp4audit.verdict.finding import Finding, Results, Unjudged

RULE = "diverged"
_LAST_STEPS = 3
_NOISE_TIMES = 5


def check(result: Comparison) -> Results:
    base, candidate = result.base.losses, result.candidate.losses
    limits = result.settings.of(RULE)
    steps = sorted(step for step in base.keys() & candidate.keys() if math.isfinite(base[step]))
    if not steps:
        return
    start, first, end = base[steps[0]], candidate[steps[0]], steps[-1]
    evidence = [f"in step {steps[0]} they were {first:#.4g} and {start:#.4g}"]
    if broken := list(takewhile(lambda step: not math.isfinite(candidate[step]), steps[::-1])):
        began = broken[-1]
        evidence.append(f"it is not finite from step {began} on")
    elif result.unequal_work:
        yield Unjudged("The runs do unequal work, so divergence is not judged.")
        return
    elif not abs(first - start) <= limits["max_start_difference"] * abs(start):
        yield Unjudged("The runs start at different losses, so divergence is not judged.")
        return
    else:
        steps = [step for step in steps if math.isfinite(candidate[step])]
        losses = [base[step] for step in steps]
        lags = [candidate[step] - base[step] - max(first - start, 0) for step in steps]
        progress, lag = start - _last(losses), _last(lags)
        # The runs' noise cancels if they see the same data. A wild candidate must not raise it.
        noise = min(_noise(lags), math.sqrt(2) * _noise(losses))
        least = max(limits["max_excess"] * abs(start), _NOISE_TIMES * noise)
        if lag <= (limit := max(limits["max_lag_share"] * progress, least)):
            return
        began = next(step for step, each in zip(steps, lags, strict=True) if each > limit)
        if progress > least:
            evidence.append(f"the base's fell by {progress:#.3g}, and it lags by {lag:#.3g}")
    name = shlex.quote(result.candidate.name)
    yield Finding(
        RULE,
        f"the candidate's loss in step {end} is {candidate[end]:#.4g}, "
        f"where the base's is {base[end]:#.4g}",
        evidence=tuple(evidence),
        fix=f"`fp4audit report {name}` names any layer with wrong numbers",
        step=began,
    )


def _last(values: list[float]) -> float:
    return sum(values[-_LAST_STEPS:]) / len(values[-_LAST_STEPS:])


def _noise(values: list[float]) -> float:
    """The standard deviation around a smooth curve, by the median of its second differences."""
    slopes = [after - before for before, after in pairwise(values)]
    bends = [abs(after - before) for before, after in pairwise(slopes)]
    # Those of normal noise have six times its variance, and a median of 0.6745 deviations.
    return statistics.median(bends or [0.0]) / (0.6745 * math.sqrt(6))
