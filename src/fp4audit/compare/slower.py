"""In `compare`: the candidate's step is longer than the base's.

The rule fires above `max_ratio`, which leaves room for a GPU's drift, only on steady timings, and
only where the step is over that limit by more than the [spread](../step.md#spread) of the two.
A gate is inconclusive where only a spread of over 15% would excuse the step, or only
[a slower host](../step.md#a-slower-host).
With `--max-slowdown`, that limit is judged instead, as an error that no waiver reaches. Runs that
do [unequal work](../compare.md#equal-work) are never held against each other.
"""

from fp4audit.audit.model import Gap
from fp4audit.compare.results import Comparison
from fp4audit.verdict.finding import Finding, Results
from fp4audit.wording import duration, give_or_take

RULE = "slower"
_MOST_SPREAD = 0.15


def name(result: Comparison) -> str:
    """The rule's name, under which its settings and waivers stand."""
    return RULE if result.max_slowdown is None else "max-slowdown"


def is_gate(result: Comparison) -> bool:
    """Whether a longer step fails the comparison."""
    severity = result.settings.of(RULE)["severity"]
    return result.max_slowdown is not None or severity in result.settings.failing_severities


def check(result: Comparison) -> Results:
    base_us, candidate_us, most = result.base.step_us, result.candidate.step_us, result.max_slowdown
    if not (base_us and candidate_us and result.has_comparable_steps):
        return
    limit_us = base_us * (result.settings.of(RULE)["max_ratio"] if most is None else 1 + most / 100)
    if candidate_us <= limit_us * (1 + (result.spread or 0)):
        savings = result.doubtful_savings
        if is_gate(result) and savings and candidate_us + sum(savings.values()) > limit_us:
            listed = "; ".join(f"{duration(time)} {what}" for what, time in savings.items())
            yield Gap(
                f"The step meets its limit only by what may be less work: it saves {listed}.",
                "Record the base again with the candidate's sequence length, masks and optimizer.",
            )
        elif candidate_us > limit_us:
            yield from _excused_by_the_spread(result)
        return
    if (result.step_on_a_faster_host_us or candidate_us) <= limit_us:
        yield from _excused_by_the_host(result)
        return
    worst = max(result.waterfall, key=lambda part: part.change_us, default=None)
    change = give_or_take(f"the step changed by {candidate_us / base_us - 1:+.1%}", result.spread)
    yield Finding(
        name(result),
        change if most is None else f"{change}, and --max-slowdown is {most:g}%",
        cause=f"mostly {worst.title}: {duration(worst.change_us)} more"
        if worst and worst.change_us > 0
        else None,
        evidence=(f"a step took {duration(base_us)}, and now takes {duration(candidate_us)}",),
        severity="error",
    )


def _excused_by_the_spread(result: Comparison) -> Results:
    doubt = "The step is over its limit, but by less than the runs' spread"
    if is_gate(result) and (result.spread or 0) > _MOST_SPREAD:
        advice = "Record both again on a quiet machine, with a job that goes on past step 12."
        yield Gap(f"{doubt} of {result.spread:.0%}, which is too wide to gate on.", advice)
    else:
        result.notes.append(f"{doubt}.")


def _excused_by_the_host(result: Comparison) -> Results:
    doubt = (
        "The step is over its limit only by time in which the GPU waits for the host, with no "
        "more kernels to launch. A slower or busier machine would do that too."
    )
    if is_gate(result):
        yield Gap(doubt, "Record both again on one quiet machine, one right after the other.")
    else:
        result.notes.append(doubt)
