"""Sets two audits side by side, and judges the difference."""

import math
from collections import Counter
from collections.abc import Iterator

from fp4audit.audit.model import Audit, Gap
from fp4audit.compare import diverged, gradient_differs, no_memory_saving, numbers, slower, work
from fp4audit.compare.gradients import gradients
from fp4audit.compare.host import step_on_a_faster_host
from fp4audit.compare.kernels import kernel_changes
from fp4audit.compare.layers import layer_changes
from fp4audit.compare.memory import memory
from fp4audit.compare.results import Comparison, Side
from fp4audit.compare.runs import View, views
from fp4audit.compare.waterfall import waterfall
from fp4audit.figures.costs import by_rank, precision_shares
from fp4audit.figures.ranks import FEWEST_TIMED_STEPS
from fp4audit.policy.blocks import missing_ranks
from fp4audit.policy.settings import Settings
from fp4audit.render.summary import rehearsed
from fp4audit.verdict.coverage import Coverage
from fp4audit.verdict.stack import Stack
from fp4audit.wording import some, spans

# An expert's tokens differ a little from run to run.
_TOLERANCE = 0.02


def compare(
    base_audit: tuple[str, Audit],
    candidate_audit: tuple[str, Audit],
    settings: Settings,
    max_slowdown: float | None = None,
) -> Comparison:
    """Compares two audits, each given with the name that it goes by."""
    base, candidate, phase = views(base_audit, candidate_audit)
    other_shapes = _differing_shapes(base, candidate)
    unequal = work.differences(base, candidate)
    obstacles = list(_obstacles(base, candidate, unequal))
    result = Comparison(
        _side(base),
        _side(candidate),
        waterfall(base, candidate, is_same_work=not unequal),
        layer_changes(base, candidate, is_same_work=not unequal),
        memory(base, candidate, same_shapes=not (other_shapes or unequal)),
        max_slowdown,
        settings,
        warnings=list(_differences(base, candidate, other_shapes)),
        kernels=kernel_changes(base, candidate),
        unequal_work=unequal or [],
        has_comparable_steps=base.is_steady and candidate.is_steady and not obstacles,
        doubtful_savings=work.doubtful_savings(base, candidate),
        gradients=gradients(base, candidate, settings.of(gradient_differs.RULE)),
        step_on_a_faster_host_us=step_on_a_faster_host(base, candidate),
    )
    if slower.is_gate(result):
        result.gaps += [*obstacles, *_partial_views(base, candidate, settings)]
    elif unequal:
        result.warnings.append(f"{_unequal(unequal)} No speedup is given.")
    for run in (base, candidate):
        _add_doubts(result, run)
    result.add(
        [
            (gradient_differs.RULE, gradient_differs.check(result)),
            (diverged.RULE, diverged.check(result)),
            (slower.name(result), slower.check(result)),
            (no_memory_saving.RULE, no_memory_saving.check(result)),
        ]
    )
    result.notes += result.unjudged.values()
    if len(candidate.audit.ranks) > 1:
        result.notes.append(f"The figures are those of rank {candidate.rank.rank}, the busiest.")
    if rehearsals := [run for run in (base, candidate) if run.audit.rehearsal]:
        result.notes += [
            f"{run.name} is a rehearsal of {rehearsed(run.audit)}: its step is the computing "
            "alone, and its loss means nothing."
            for run in rehearsals
        ]
    elif bool(result.base.losses) != bool(result.candidate.losses):
        result.notes.append("Only one run has a loss, so the losses are not compared.")
    if result.waterfall and phase != "untraced":
        result.notes.append("A run has no untraced steps, so both step times include tracing.")
    return result


def _side(run: View) -> Side:
    audit = run.audit
    return Side(
        run.name,
        audit.run.command,
        audit.run.gpu,
        precision_shares(by_rank(audit.gemms)),
        run.step_us,
        {} if audit.rehearsal else numbers.by_step(audit, "loss"),
        audit.run.constructed,
        {} if audit.rehearsal else numbers.by_step(audit, "gradient_norm"),
        numbers.errors(audit),
        Coverage(audit, Stack(audit)).share,
        run.step_spread,
    )


def _obstacles(base: View, candidate: View, unequal: list[str] | None) -> Iterator[Gap]:
    """Why one run's step says nothing of the other's."""
    if bool(base.audit.rehearsal) != bool(candidate.audit.rehearsal):
        advice = "Compare two rehearsals, or two real runs."
        yield Gap("A rehearsal's step cannot be held against a real one's.", advice)
    gpus = base.audit.run.gpu, candidate.audit.run.gpu
    if all(gpus) and gpus[0] != gpus[1]:
        advice = "Record both on one kind of GPU."
        yield Gap(f"A step on {gpus[1]} cannot be held against one on {gpus[0]}.", advice)
    if unequal:
        advice = "Record the base again with the candidate's model, batch and ranks."
        yield Gap(_unequal(unequal), advice)
    elif unequal is None and base.rank.steps and candidate.rank.steps:
        yield Gap("A run shows no linear layer's shape, so its work is not known to be equal.")


def _unequal(differences: list[str]) -> str:
    return f"The runs do unequal work: they differ in {'; '.join(differences)}."


def _partial_views(base: View, candidate: View, settings: Settings) -> Iterator[Gap]:
    """Names missing ranks: one may do other work, and a rehearsed one times only itself."""
    old, new = ({rank.rank for rank in run.audit.ranks} for run in (base, candidate))
    if base.audit.rehearsal and candidate.audit.rehearsal and old != new:
        message = f"The rehearsals are of other ranks: {spans(old)} against {spans(new)}."
        yield Gap(message, "Give both the same --rehearse.")
    for run, recorded in ((base, old), (candidate, new)):
        missing = settings.ranks - recorded if settings.ranks else missing_ranks(run.audit)
        if missing and recorded and not run.audit.rehearsal:
            advice = "Give the folder of every node's audit, or name `ranks` in the settings."
            yield Gap(f"{run.name} lacks rank {spans(missing)}.", advice)


def _differing_shapes(base: View, candidate: View) -> list[str]:
    before, after = _work_by_weight(base), _work_by_weight(candidate)
    if not (before and after):
        return []
    differences = []
    for k, n in before | after:
        old, new = before.get((k, n), (0, 0)), after.get((k, n), (0, 0))
        if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(old, new, strict=True)):
            sides = (
                f"{calls:g} x {tokens:,.0f} tokens" if calls else "nothing"
                for calls, tokens in (old, new)
            )
            differences.append(f"{k}x{n} layers run {' against '.join(sides)}")
    return differences


def _work_by_weight(run: View) -> dict[tuple[int, int], tuple[float, float]]:
    """For each size of weight, its forward calls in a step and their mean tokens."""
    calls: Counter[tuple[int, int]] = Counter()
    tokens: Counter[tuple[int, int]] = Counter()
    for gemm in run.gemms:
        if gemm.pass_ == "fprop" and gemm.calls and gemm.m and gemm.k and gemm.n:
            calls[gemm.k, gemm.n] += gemm.calls
            tokens[gemm.k, gemm.n] += gemm.calls * gemm.m
    return {size: (calls[size] / run.steps, tokens[size] / calls[size]) for size in calls}


def _differences(base: View, candidate: View, other_shapes: list[str]) -> Iterator[str]:
    before, after = base.audit.run, candidate.audit.run
    if before.gpu != after.gpu:
        yield f"The runs differ in GPU: {before.gpu or 'unknown'} against {after.gpu or 'unknown'}."
    if (before.world_size or 1) != (after.world_size or 1):
        yield f"The runs differ in ranks: {before.world_size or 1} against {after.world_size or 1}."
    if bool(base.audit.rehearsal) != bool(candidate.audit.rehearsal):
        yield "Only one run is a rehearsal, whose step has no communication and no idle time."
    if other_shapes:
        yield f"The runs differ in shapes: {some(other_shapes, 2)}."


def _add_doubts(result: Comparison, run: View) -> None:
    result.gaps += [Gap(f"{run.name}: {gap.message}", gap.fix) for gap in run.audit.gaps]
    # The ranks wait for each other, so one that shared its GPU stretched the step of all.
    if any(rank.shares_gpu for rank in run.audit.ranks):
        advice = "Record it again, with the GPU to itself."
        result.gaps.append(Gap(f"{run.name} shared its GPU with another process.", advice))
    elif not (run.step_us and run.rank.steps and run.rank.busy_us):
        result.gaps.append(
            Gap(f"{run.name} has no timed steps.", "Record it with `fp4audit check --save FILE`.")
        )
    elif not run.is_steady:
        doubt = (
            f"{run.name} has fewer than {FEWEST_TIMED_STEPS} measured steps."
            if run.rank.steps < FEWEST_TIMED_STEPS
            else f"The times of {run.name} are unsteady, as on a shared GPU."
        )
        if not slower.is_gate(result):
            result.warnings.append(doubt)
        else:
            result.gaps.append(Gap(doubt, "Record it again, with the GPU to itself."))
