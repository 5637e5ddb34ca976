"""Summing a gradient in 16 bits loses a material share of it.

BF16 keeps 8 bits, so the more microbatches a sum already holds, the more of the next one is rounded
away. In its last step, `check` adds a sample of each quantized layer's terms up twice: in FP32, and
in the type of the job's own sum. The rule fires where the two lie over `max_loss` apart, which is
about what FP8 itself costs.
"""

from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, where_of_layers
from fp4audit.wording import count

RULE = "lossy-accumulation"
NEEDS = ("probe", "gradients", "accumulations")


def check(case: Case) -> Results:
    if case.coverage.precision_only:
        yield from case.coverage.unjudged()
    limit = case.settings.of(RULE)["max_loss"]
    if rows := [row for row in case.audit.accumulations if (row.rounding or 0) > limit]:
        where, words = where_of_layers(case.audit, rows), case.stack.words("lossy", "gradients")
        worst = max(rows, key=lambda row: row.rounding or 0)
        yield Finding(
            RULE,
            f"the gradients of {count(len(where.modules), 'layer')} are summed too coarsely",
            where,
            words["text"],
            (f"{worst.module}: {worst.rounding:.1%} off after {count(worst.calls, 'term')}",),
            fix=words["fix"],
        )
