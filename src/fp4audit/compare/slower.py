"""In `compare`: the candidate's step is longer than the base's.

The rule fires above `max_ratio`, which leaves room for a GPU's drift, and only on steady timings.
With `--max-slowdown`, that limit is judged instead, as an error. Runs that do
[unequal work](../compare.md#equal-work) are never held against each other.
"""

from collections.abc import Iterator

from fp4audit.compare.results import Comparison
from fp4audit.verdict.finding import Finding
from fp4audit.wording import duration

RULE = "slower"
MAX_SLOWDOWN = "max-slowdown"


def is_gate(result: Comparison) -> bool:
    """Whether a longer step fails the comparison."""
    severity = result.settings.of(RULE)["severity"]
    return result.max_slowdown is not None or severity in result.settings.failing_severities


def check_steps(result: Comparison) -> Iterator[Finding]:
    base_us, candidate_us, most = result.base.step_us, result.candidate.step_us, result.max_slowdown
    limits = result.settings.of(RULE)
    max_ratio = limits["max_ratio"] if most is None else 1 + most / 100
    if not (base_us and candidate_us and candidate_us / base_us > max_ratio):
        return
    worst = max(result.waterfall, key=lambda part: part.change_us, default=None)
    change = f"the step changed by {100 * (candidate_us / base_us - 1):+.1f}%"
    yield Finding(
        RULE if most is None else MAX_SLOWDOWN,
        change if most is None else f"{change}, and --max-slowdown is {most:g}%",
        cause=f"mostly {worst.title}: {duration(worst.change_us)} more"
        if worst and worst.change_us > 0
        else None,
        evidence=(f"a step took {duration(base_us)}, and now takes {duration(candidate_us)}",),
        severity=limits["severity"] if most is None else "error",
    )
