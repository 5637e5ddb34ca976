"""A quantized layer gets gradients, yet its weights do not follow them.

`check` compares a sample of each layer's weights at the end of warm-up and of the run, and looks
who holds them. The rule fires in three cases:

- No optimizer holds them and none has changed, as when a conversion replaces layers after the
  optimizer was built.
- An optimizer's master weights have moved by over `min_master_movement` of their size, and none of
  the layer's weights has changed.
- They are stored quantized, an optimizer without master weights rounds each update into them, and
  fewer than `min_changed_share` have changed.

A learning rate of zero, a warm-up whose updates are still too small to show, a frozen layer and a
step that a loss scaler skips are healthy. A job without an optimizer is not judged.
"""

from collections import defaultdict

from fp4audit.audit.model import Gemm, Update
from fp4audit.precision import is_low
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.wording import count

RULE = "weights-not-updated"
NEEDS = ("probe", "gradients")


def check(case: Case) -> Results:
    audit = case.audit
    if case.coverage.precision_only:
        yield from case.coverage.unjudged()
    elif case.coverage.share is not None and not audit.updates:
        yield Unjudged("needs gradients and an update in the last step of `check`")
    stuck = stuck_layers(case)
    by_holder: dict[str, list[Gemm]] = defaultdict(list)
    for gemm in audit.gemms if stuck else []:
        if (key := (gemm.rank, gemm.module or "")) in stuck and is_low(gemm.dispatched):
            by_holder[stuck[key].holder].append(gemm)
    for holder, gemms in by_holder.items():
        where, words = Where.of(gemms), case.stack.words(f"held-by-{holder}", "numerics")
        most = max((stuck[g.rank, g.module or ""] for g in gemms), key=lambda each: each.changed)
        layers = count(len(where.modules), "quantized layer")
        changed = f"at most {most.changed:.1%}" if most.changed else "none"
        yield Finding(
            RULE,
            f"the weights of {layers} do not follow their gradients",
            Where(where.modules, (), where.ranks, where.source),
            words["text"],
            (f"{changed} changed after warm-up, at a learning rate of {most.learning_rate:.3g}",),
            fix=words["fix"],
        )


def stuck_layers(case: Case) -> dict[tuple[int, str], Update]:
    return {(each.rank, each.module): each for each in case.audit.updates if _is_stuck(case, each)}


def _is_stuck(case: Case, update: Update) -> bool:
    if not update.learning_rate or update.holder == "optimizer":
        return False
    limits = case.settings.of(RULE)
    if update.holder == "rounding":
        return bool(update.changed < limits["min_changed_share"])
    has_moved = (update.copies_moved or 0) > limits["min_master_movement"]
    return not update.changed and (
        update.holder == "none" or (update.holder == "copy" and has_moved)
    )
