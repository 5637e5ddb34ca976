"""A quantized GEMM's result is much further from the exact product than its recipe would be.

A GEMM can run in the right precision and give wrong numbers, which the loss may hide for hundreds
of steps. In its last step, `check` takes a sample of each quantized GEMM's real result. It sets
that beside the exact product of the high-precision operands and current weights, and beside the
recipe emulated on the same tensors with fresh scales. Healthy errors differ eightfold between
layers, so only the two together tell.

The rule fires above `max_ratio` times the recipe's error plus `slack`. Where delayed scaling's own
scales hold from half to 16 times a tensor's amax, what they give counts as the recipe's too. It
also fires where a cached quantized weight is over `max_staleness` times as far from the weight as a
new cast would be, which shows before the result does.

A compiled region is run again uncompiled, and its layers are judged there. The rule also fires
where a real result is further from that run's than `max_compiled_ratio` times what rounding does
to it, plus `slack`. That is at least what its operands' types do to a product of Gaussian values.
[Numerics](../numerics.md) has the method and what it cannot see.
"""

from collections import defaultdict

from fp4audit.audit.model import Numbers
from fp4audit.verdict import numbers
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results
from fp4audit.wording import count

RULE = "wrong-result"
NEEDS = ("probe",)


def check(case: Case) -> Results:
    diagnosis = case.diagnosis
    yield from case.coverage.unjudged()
    by_cause: dict[numbers.Cause, list[Numbers]] = defaultdict(list)
    for row in filter(diagnosis.is_wrong, diagnosis.judged):
        by_cause[diagnosis.cause(row)].append(row)
    for cause, rows in by_cause.items():
        where, words = diagnosis.where(rows), case.stack.words(cause.topic, "numerics")
        worst = max(rows, key=lambda row: (row.error or 0) - (row.recipe_error or 0))
        evidence = [numbers.describe(worst), numbers.describe_scale(worst) if cause.harm else None]
        if cause.topic == "miscompiled":
            worst = max(rows, key=lambda row: row.compiled_error or 0)
            evidence = [numbers.describe_compiled(worst, diagnosis.rounding(worst))]
        if cause.topic == "stale-weights" and (staleness := max(r.staleness or 0 for r in rows)):
            evidence.append(f"a cached weight is {staleness:.1f} times as far off as a new cast")
        names = {"harm": cause.harm, "margin": diagnosis.margin, "gain": f"{worst.gain or 0:.3g}"}
        names["history"] = diagnosis.history
        yield Finding(
            RULE,
            f"the results of {count(len(where.modules), 'quantized layer')} are not the recipe's",
            where,
            words["text"].format(**names),
            tuple(filter(None, evidence)),
            fix=words["fix"],
        )
