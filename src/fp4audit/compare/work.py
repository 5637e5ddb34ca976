"""Whether two runs' steps do the same work, so that their times can be held against each other.

Fused and unfused layers, other microbatches of the same tokens, padding and recomputation are ways
of doing the same work.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fp4audit.audit.model import Audit
from fp4audit.compare.runs import View
from fp4audit.figures.budget import kernel_times
from fp4audit.policy.blocks import blocks

_TOLERANCE = 0.02
# Quantized experts have their tokens padded, and each rank's share of them changes.
_EXPERTS_TOLERANCE = 0.15
_LEAST_PRODUCTS_SHARE = 0.001
# Clocks alone move a kernel by a tenth from run to run.
_CLOCKS_SHARE = 0.15


class _Work(NamedTuple):
    """What the linear layers of some ranks do in one step."""

    flops: float
    expert_flops: float  # a part of `flops`
    tokens: float | None  # through the median layer
    blocks: int  # 0 if the layers' names do not tell
    product_flops: float  # beside `flops`: of two activations, as in unfused attention


def differences(base: View, candidate: View) -> list[str] | None:
    """What differs, as "blocks, 4 against 3". None if a run's shapes are not known."""
    shared = {r.rank for r in base.audit.ranks} & {r.rank for r in candidate.audit.ranks}
    old, new = (_work(run.audit, shared or {run.rank.rank}) for run in (base, candidate))
    sizes = base.audit.run.world_size or 1, candidate.audit.run.world_size or 1
    return list(_differences(old, new, sizes)) if old.flops and new.flops else None


def doubtful_savings(base: View, candidate: View) -> dict[str, float]:
    """The time that the candidate saves in kernels whose work an audit does not hold."""
    savings = {}
    old, new = (_times(run, "attention") for run in (base, candidate))
    before, after = (sum(times[name] for name in old.keys() & new.keys()) for times in (old, new))
    if before - after > _CLOCKS_SHARE * before:
        savings["in the same attention kernels, as shorter sequences would"] = before - after
    if (optimizer := _times(base, "optimizer")) and not _times(candidate, "optimizer"):
        savings["by running no optimizer on the GPU"] = sum(optimizer.values())
    return savings


def _times(run: View, role: str) -> dict[str, float]:
    times = kernel_times(run.audit, run.rank.rank)
    return {each.kernel.name: each.us for each in times if each.role == role}


def _differences(old: _Work, new: _Work, sizes: tuple[int, int]) -> Iterator[str]:
    if sizes[0] != sizes[1]:
        yield f"ranks, {sizes[0]} against {sizes[1]}"
        return
    if old.tokens and new.tokens and not math.isclose(old.tokens, new.tokens, rel_tol=_TOLERANCE):
        yield f"tokens a step, {old.tokens:,.0f} against {new.tokens:,.0f}"
    if old.blocks and new.blocks and old.blocks != new.blocks:
        yield f"blocks, {old.blocks} against {new.blocks}"
    room = _TOLERANCE * old.flops + _EXPERTS_TOLERANCE * min(old.expert_flops, new.expert_flops)
    if abs(new.flops - old.flops) > room:
        yield f"the linear layers' GEMM work, by {new.flops / old.flops - 1:+.0%}"
    # Fused attention has no such GEMMs, and rotary embeddings have tiny ones.
    least, most = sorted((old.product_flops, new.product_flops))
    if least > _LEAST_PRODUCTS_SHARE * old.flops and most - least > _TOLERANCE * most:
        yield f"attention's GEMM work, by {new.product_flops / old.product_flops - 1:+.0%}"


def _work(audit: Audit, ranks: set[int]) -> _Work:
    steps = {rank.rank: rank.steps for rank in audit.ranks if rank.rank in ranks and rank.steps}
    layers = [x for x in audit.layers if x.rank in steps and x.kind == "linear"]
    coarse = {(layer.rank, layer.module): layer.coarse for layer in layers}
    products = {(x.rank, x.module) for x in audit.layers if x.rank in steps and x.kind == "product"}
    flops = expert_flops = product_flops = 0.0
    tokens: Counter[tuple[int, str]] = Counter()
    for gemm in audit.gemms:
        key = gemm.rank, gemm.module or ""
        if gemm.rank not in steps or gemm.pass_ == "recompute" or gemm.untraced or not gemm.flops:
            continue
        calls = gemm.calls / steps[gemm.rank]
        if key in products:
            product_flops += calls * gemm.flops
        if key not in coarse:
            continue
        flops += calls * gemm.flops
        if gemm.groups > 1 or "expert" in key[1]:
            expert_flops += calls * gemm.flops
        elif gemm.pass_ == "fprop" and not coarse[key]:
            tokens[key] += round(calls * (gemm.m or 0))
    stack = {} if any(coarse.values()) else blocks(Audit(audit.run, layers=layers))
    median = statistics.median(tokens.values()) if tokens else None
    return _Work(flops, expert_flops, median, len(stack), product_flops)
