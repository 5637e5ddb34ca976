"""A quantized layer's Dgrad takes a quarter longer than its Fprop, which does the same work.

Dgrad swaps the layer's inputs and outputs, so cuBLAS may pick a worse kernel for it, and it casts
the gradient, which is larger than the input wherever a layer widens.

The *kernel* is to blame if it takes `max_ratio` of Fprop's. The *casts* are to blame if only the
ratio with casts reaches `max_ratio_with_casts`; every cast serves two of the three passes, so half
of each pass's casts is counted. Either way the difference must be at least `min_extra_us` for each
call, and larger than the spread of the two timings. GEMMs that run beside communication are left
out, and so are those with an activation fused in.
"""

from collections import defaultdict
from operator import sub

from fp4audit.audit.model import Gemm
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import LOW
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.wording import count, duration, short_kernel

RULE = "dgrad-slowdown"
NEEDS = ("timing",)
TIMED = True
_Pair = tuple[Gemm, Gemm]  # a layer's Fprop and Dgrad
_OF_THE_KERNEL = {
    "text": "the kernel is to blame: the one chosen for Dgrad's shape is slower",
    "fix": "widen or pad the narrow dimension, try a newer cuBLAS, or keep the layer in BF16",
}


def check(case: Case) -> Results:
    limits, steps = case.settings.of(RULE), case.timed_steps
    slow: dict[str, list[_Pair]] = defaultdict(list)
    classify = Classifier(case.settings.kernels).classify
    for rank in filter(steps.__contains__, case.by_rank):
        gemms = case.by_rank[rank]
        low = [g for g in gemms if g.gemm_us and g.executed in LOW and not g.overlapped]
        low = [g for g in low if "fused-activation" not in classify(g.kernel or "").tags]
        fprops = {gemm.module: gemm for gemm in low if gemm.pass_ == "fprop"}
        for module, dgrad in {gemm.module: gemm for gemm in low if gemm.pass_ == "dgrad"}.items():
            if module and (fprop := fprops.get(module)) and (blame := _blame(fprop, dgrad, limits)):
                slow[blame].append((fprop, dgrad))
    if case.stack.has_compiled_casts:
        slow.pop("casts", None)
    for blame, pairs in slow.items():
        yield _finding(blame, pairs, steps, _words(case, blame, pairs[0][1]))


def _words(case: Case, blame: str, dgrad: Gemm) -> dict[str, str]:
    if blame == "kernel":
        return _OF_THE_KERNEL
    if case.stack.has_eager_casts:
        return case.stack.words("eager-casts")
    # Only plain FP8 has a cheaper recipe: any other format would be given up.
    is_te_fp8 = (dgrad.backend, dgrad.executed) == ("te", "fp8")
    has_choice = is_te_fp8 and dgrad.recipe != "DelayedScaling"
    return case.stack.words("gradient-casts" if has_choice else "cheapest-casts")


def _times(fprop: Gemm, dgrad: Gemm, blame: str) -> tuple[float, float]:
    share = 0.5 if blame == "casts" else 0.0
    return (
        (fprop.gemm_us or 0) + share * (fprop.quantize_us or 0),
        (dgrad.gemm_us or 0) + share * (dgrad.quantize_us or 0),
    )


def _blame(fprop: Gemm, dgrad: Gemm, limits: dict[str, float]) -> str | None:
    for blame, limit in (("kernel", "max_ratio"), ("casts", "max_ratio_with_casts")):
        forward, backward = _times(fprop, dgrad, blame)
        if backward >= limits[limit] * forward:
            noise = max(limits["min_extra_us"], (fprop.spread_us or 0) + (dgrad.spread_us or 0))
            is_alike = (fprop.executed, fprop.flops) == (dgrad.executed, dgrad.flops)
            if is_alike and backward - forward >= noise:
                return blame
    return None


def _ratio(pair: _Pair, blame: str) -> float:
    forward, backward = _times(*pair, blame)
    return backward / forward


def _finding(
    blame: str, pairs: list[_Pair], steps: dict[int, int], words: dict[str, str]
) -> Finding:
    worst = max(pairs, key=lambda pair: _ratio(pair, blame))
    rank = worst[0].rank
    lost = -sum(sub(*_times(f, d, blame)) * d.calls for f, d in pairs if d.rank == rank)
    where = Where.of(dgrad for _, dgrad in pairs)
    return Finding(
        RULE,
        f"Dgrad takes up to {_ratio(worst, blame):.2f}x as long as Fprop in "
        f"{count(len(where.modules), 'layer')}",
        where,
        cause=words["text"],
        evidence=(
            f"{worst[0].module}: {_ratio(worst, 'kernel'):.2f}x for the kernels, "
            f"{_ratio(worst, 'casts'):.2f}x with casts",
            *(
                f"{g.pass_.title()} {g.m}x{g.k}x{g.n} in {duration(g.gemm_us or 0)}: "
                f"{short_kernel(g.kernel)}"
                for g in worst
            ),
        ),
        cost=f"{duration(lost / steps[rank])} a step (measured)",
        fix=words["fix"],
        lost_us=lost / steps[rank],
    )
