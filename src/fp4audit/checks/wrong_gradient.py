"""The gradient that the optimizer gets is not what the step's passes add up to.

Each Wgrad can be right while their sum is not: one call overwrites the others, a CUDA graph reuses
the buffer, or nobody clears the last step's. In its last step, `check` follows a sample of each
quantized layer's gradient through every microbatch and call. The rule fires where one of these is
over `max_error` of the sum, beyond what rounding explains:

- what the additions lost or made up;
- what the gradient held before the first of them;
- in a job of one rank, the distance of the optimizer's gradient from the sum;
- with several ranks or under FSDP1, what was cleared between two backward passes.

Loss scaling, clipping, masks, the job's own gradient hooks, tied weights, reductions and sums kept
elsewhere are healthy. With several ranks, each judges its own additions, and not the reduction.
A sum that is emptied between two passes is missing evidence if nothing shows where it went. It is
unjudged if the step had more passes than those before it, as when a loop skips an update.
"""

from collections import defaultdict
from dataclasses import replace

from fp4audit.audit.model import LOST_SUM, Accumulation, Audit, Gap
from fp4audit.probe.events import INSPECTED, MEASURED, UNTRACED
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, where_of_layers
from fp4audit.wording import count, fold, some

RULE = "wrong-gradient"
NEEDS = ("probe", "gradients", "accumulations")


def check(case: Case) -> Results:
    audit, limit = case.audit, case.settings.of(RULE)["max_error"]
    if case.coverage.precision_only:
        yield from case.coverage.unjudged()
    elif case.coverage.share is not None and not audit.accumulations:
        yield Unjudged("needs gradients and an update in the last step of `check`")
    if emptied := fold(dict.fromkeys(x.module for x in audit.accumulations if _is_untraced(x))):
        yield Gap(
            f"The gradients of {some(emptied, 2)} were emptied between two backward passes, "
            "and nothing shows where they went.",
            "Check the job on one rank, where they are followed to the optimizer. "
            "For a verdict on precision only, check with `--no-numerics`.",
            topic=LOST_SUM,
        )
    skipping = _may_have_skipped(audit)
    by_cause: dict[str, list[tuple[float, Accumulation]]] = defaultdict(list)
    for row in audit.accumulations:
        allowed = limit + 2 * (row.rounding or 0)
        if (row.carried or 0) > allowed:
            by_cause["carried"].append((row.carried or 0, row))
        elif (row.strayed or 0) > allowed:
            by_cause[_cause_of_straying(audit, row)].append((row.strayed or 0, row))
        elif (row.error or 0) > allowed and row.rank in skipping:
            yield Unjudged(
                "the step had more backward passes than usual, as after a skipped update"
            )
        elif (row.error or 0) > allowed:
            is_last = row.last_error is not None and row.last_error < allowed
            by_cause["last-only" if is_last else "changed"].append((row.error or 0, row))
    for cause, found in by_cause.items():
        error, worst = max(found, key=lambda each: each[0])
        where = replace(where_of_layers(audit, [row for _, row in found]), passes=("wgrad",))
        words, layers = case.stack.words(cause, "gradients"), len(where.modules)
        yield Finding(
            RULE,
            f"the gradients of {count(layers, 'quantized layer')} are not their passes' sum",
            where,
            words["text"],
            (f"{worst.module}: off by {error:.2f} of the sum of its {count(worst.calls, 'term')}",),
            fix=words["fix"],
        )


def _is_untraced(row: Accumulation) -> bool:
    return row.error is None and row.last_error == 0


def _cause_of_straying(audit: Audit, row: Accumulation) -> str:
    if row.overwrites:
        return "overwritten"
    own = (gemm for gemm in audit.gemms if (gemm.rank, gemm.module) == (row.rank, row.module))
    return "aliased" if any(gemm.captured for gemm in own) else "misadded"


def _may_have_skipped(audit: Audit) -> set[int]:
    """Those ranks. A skipped update's passes are thrown away, and the next step counts them."""
    counted = [step for step in audit.steps if step.backward_passes is not None]
    usual: dict[int, list[int]] = defaultdict(list)
    for step in (each for each in counted if each.phase in (MEASURED, UNTRACED)):
        usual[step.rank].append(step.backward_passes or 0)
    last = (step for step in counted if step.phase == INSPECTED)
    return {x.rank for x in last if (x.backward_passes or 0) > min(usual[x.rank], default=0)}
