"""The weight gradients of quantized layers are missing, all zero or not finite.

A job can launch the right kernels and still learn nothing: a scale may underflow, or a kernel may
be broken on one GPU. `check` looks at the gradients where no step is timed: at the end of warm-up,
of the trace, and of the last two steps. Each optimizer's are read as it steps. The last look
decides, but a single step may have no signal, so gradients count as zero only if the look before it
agrees.

Gradients that are not finite are dated by the first look that found them so, or by the loss, which
is known for every step. The finding tells where they began if that was seen: in the backward pass
of a step with a finite loss, or in one layer's GEMM. If the loss came first, the fix gives the
`--warmup` that looks at the step before. The rule also fires where a run ends with two or more
losses of NaN and no finite gradients, as when it crashes or skips every step.

A gradient is missing if the layer trains in every step and its optimizer steps, yet no look finds
one, though other layers have theirs. The rule also fires where a quantized layer, frozen or not,
gives no gradient to an input that needs one, so that the layers before it lose theirs.

Frozen layers and steps that a loss scaler skips are left out. So is a zero gradient in a layer
that does not run in every step, such as one expert. Under ZeRO and FSDP1 a gradient is zero only if
every rank's shard is. Convergence is not judged.
"""

import math
from collections import defaultdict
from dataclasses import replace

from fp4audit.audit.model import Audit, Gemm, Step
from fp4audit.precision import is_low
from fp4audit.probe.events import CUT, ZERO, ZERO_SHARD
from fp4audit.verdict import numbers
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.wording import count, fold, some

RULE = "dead-gradients"
NEEDS = ("gradients",)
_WORDS = {ZERO: "all zero", "non-finite": "not finite"}
_FIX = (
    "run the same step in BF16: if it is sound, suspect the recipe's scaling "
    "or this GPU's kernels; if not, the loss or the data"
)
_INHERITED = "they inherit it from the loss, so it began in that step's forward pass or earlier"
_TO_LOCATE = "check with `--warmup {}`, which judges each GEMM of the last step with a finite loss"


def check(case: Case) -> Results:
    audit = case.audit
    zero = _without_a_live_shard(audit)
    if zero and not audit.has_all_ranks:
        names = some(fold(sorted({module for _, module in zero})), 2)
        yield Unjudged(
            f"needs the other ranks' shards of {names}, as those that were seen are zero"
        )
    dead = _dead(audit, zero if audit.has_all_ranks else set())
    losses = _last_non_finite_losses(audit)
    for state, gemms in dead.items():
        # What is not finite spreads through every pass, wherever it began.
        where = replace(Where.of(gemms), passes=("wgrad",) if state == ZERO else ())
        layers = count(len(where.modules), "quantized layer")
        finding = Finding(RULE, f"the gradients of {layers} are {_WORDS[state]}", where, fix=_FIX)
        yield _dated(finding, audit, losses) if state == "non-finite" else finding
    yield from _missing(case)
    if cuts := [row for row in audit.numerics if row.unjudged == CUT]:
        where, words = case.diagnosis.where(cuts), case.stack.words("cut", "gradients")
        message = f"the backward path ends at {count(len(where.modules), 'quantized layer')}"
        yield Finding(RULE, message, where, words["text"], fix=words["fix"])
    ranks = tuple(rank for rank, steps in losses.items() if _is_lost(steps))
    if ranks and "non-finite" not in dead:
        finding = Finding(RULE, "the loss is not finite", Where(ranks=ranks), fix=_FIX)
        yield _dated(finding, audit, losses)
    elif not any(layer.gradient for layer in audit.layers):
        yield Unjudged("needs the gradients that `check` looks at in its last step")


def _dead(audit: Audit, zero_shards: set[tuple[int, str]]) -> dict[str, list[Gemm]]:
    states = {
        (layer.rank, layer.module): layer.gradient
        for layer in audit.layers
        if layer.gradient in _WORDS
    }
    states |= dict.fromkeys(zero_shards, ZERO)
    steps = {rank.rank: rank.steps for rank in audit.ranks}
    dead: dict[str, list[Gemm]] = defaultdict(list)
    for gemm in audit.gemms if states else []:
        state = states.get((gemm.rank, gemm.module or ""))
        sits_steps_out = state == ZERO and gemm.calls < steps.get(gemm.rank, 0)
        if state and (is_low(gemm.executed) or is_low(gemm.dispatched)) and not sits_steps_out:
            dead[state].append(gemm)
    return dead


def _without_a_live_shard(audit: Audit) -> set[tuple[int, str]]:
    zero = [layer for layer in audit.layers if layer.gradient == ZERO_SHARD]
    if not zero:
        return set()
    alive = {(x.stage, x.module) for x in audit.layers if x.gradient == "alive"}
    training = {(gemm.rank, gemm.module) for gemm in audit.gemms if not gemm.forward_only}
    return {(x.rank, x.module) for x in zero if (x.stage, x.module) not in alive} & training


def _missing(case: Case) -> Results:
    audit = case.audit
    lacking = {(each.rank, each.module) for each in audit.weights if each.lacks_gradient}
    if not lacking:
        return
    lacking -= {(layer.rank, layer.module) for layer in audit.layers if layer.gradient}
    # A framework may take all gradients away before the update.
    steps = {rank.rank: rank.steps for rank in audit.ranks}
    shown = {layer.rank for layer in audit.layers if layer.gradient}
    gemms = [
        gemm
        for gemm in audit.gemms
        if (gemm.rank, gemm.module) in lacking
        and gemm.rank in shown
        and gemm.calls >= steps[gemm.rank]
    ]
    if gemms:
        has_wgrad = any(gemm.pass_ == "wgrad" for gemm in gemms)
        words = case.stack.words("dropped" if has_wgrad else "unreached", "gradients")
        where = replace(Where.of(gemms), passes=("wgrad",))
        message = f"the gradients of {count(len(where.modules), 'quantized layer')} are missing"
        yield Finding(RULE, message, where, words["text"], fix=words["fix"])


def _last_non_finite_losses(audit: Audit) -> dict[int, list[Step]]:
    """Each rank's steps since its last finite loss."""
    broken: dict[int, list[Step]] = defaultdict(list)
    for step in audit.steps:
        if step.loss is not None and not math.isfinite(step.loss):
            broken[step.rank].append(step)
        elif step.loss is not None:
            broken.pop(step.rank, None)
    return broken


def _is_lost(steps: list[Step]) -> bool:
    """One batch may have no labels, and a scaled loss may overflow to infinity on purpose."""
    has_gradients = any(step.gradient_norm is not None for step in steps)
    return sum(math.isnan(step.loss or 0) for step in steps) > 1 and not has_gradients


def _dated(finding: Finding, audit: Audit, losses: dict[int, list[Step]]) -> Finding:
    """Adds when, and if it is known where, the first value that is not finite was seen."""
    of_loss = min((steps[0].step for steps in losses.values()), default=None)
    looks = {layer.non_finite_step for layer in audit.layers}
    step = min(filter(None, (of_loss, *looks)), default=None)
    if step is None:
        return finding
    evidence = [f"the loss is not finite from step {of_loss} on"] if of_loss else []
    if step in looks:
        first = some(fold(x.module for x in audit.layers if x.non_finite_step == step), 2)
        evidence.append(f"in step {step}, gradients were not finite in {first}")
    sources = [row for row in audit.numerics if row.error == math.inf]
    evidence += map(numbers.describe, sources[:2])
    message = f"{finding.message}, first seen in step {step}"
    finding = replace(finding, message=message, evidence=tuple(evidence), step=step)
    if _has_finite_loss(audit, step):
        return replace(finding, cause="it began in a backward pass, as that step's loss is finite")
    if step != of_loss or sources:
        return finding
    return replace(
        finding,
        cause=_INHERITED if finding.where.modules else None,
        fix=f"{_TO_LOCATE.format(step - 1)}; or {_FIX}" if _can_locate(audit, step) else _FIX,
    )


def _has_finite_loss(audit: Audit, step: int) -> bool:
    losses = [each.loss for each in audit.steps if each.step == step and each.loss is not None]
    return bool(losses) and all(map(math.isfinite, losses))


def _can_locate(audit: Audit, step: int) -> bool:
    """Whether a `check` would see more if its warm-up ended in the step before this one."""
    warmup = [each.step for each in audit.steps if each.phase == "warmup"]
    inspected = [each.step for each in audit.steps if each.phase == "inspected"]
    is_seen = step - 1 in (*inspected, max(warmup, default=0))
    return bool(warmup) and _has_finite_loss(audit, step - 1) and not is_seen
