"""Each layer's gradient against the base's."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fp4audit.compare.results import Gradients, LayerGradient
from fp4audit.compare.runs import View
from fp4audit.compare.sketches import Pair, paired

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")
# Sizes within this share of each other are taken for equal.
_NEAR = 0.1


def gradients(base: View, candidate: View, limits: Mapping[str, Any]) -> Gradients:
    lacking = [run.name for run in (base, candidate) if not run.audit.sketches]
    if lacking:
        return Gradients(why_not=None if lacking[1:] else f"{lacking[0]} has no sketches of them")
    if base.audit.run.world_size != candidate.audit.run.world_size:
        return Gradients(why_not="the runs differ in ranks")
    found = paired(base.audit, candidate.audit, limits["max_weight_difference"])
    why_not = "; ".join(found.refusals)
    pooled = _with_experts_pooled(found.pairs)
    if not (pairs := [each for each in pooled if each.base.any()]):
        other = "the base's are all zero" if pooled else "the runs have sketches of other steps"
        return Gradients(why_not=why_not or other)
    factor = _common_factor(pairs)
    # Of a layer's ranks the worst comes last, and so remains.
    measured = sorted((_measured(each, factor) for each in pairs), key=lambda each: each.error)
    worst = {each.module: each for each in measured}
    median = statistics.median(each.error for each in worst.values())
    usual = min(max(limits["max_ratio"] * median, limits["min_error"]), limits["max_error"])
    routed = _routed(base) | _routed(candidate)
    layers = []
    for module in dict.fromkeys(each.module for each in pairs):
        layer, limit = worst[module], limits["max_routed_error"] if module in routed else usual
        # Rounding and other routes turn a gradient, but hardly change its length.
        stands_out = layer.error > limit or abs(layer.length - 1) > limits["min_error"]
        layers.append(replace(layer, stands_out=stands_out))
    left_out = (*found.left_out, *sorted({each.module for each in pooled} - worst.keys()))
    return Gradients(found.step, factor, median, tuple(layers), left_out, why_not or None)


def _measured(pair: Pair, factor: float) -> LayerGradient:
    size = math.hypot(*pair.base)
    base, candidate = pair.base / size, pair.candidate / (size * factor)
    figures = math.dist(candidate, base), float(candidate @ base), math.hypot(*candidate)
    return LayerGradient(pair.module, pair.rank, *figures, stands_out=False)


def _with_experts_pooled(pairs: list[Pair]) -> list[Pair]:
    """One expert's gradient changes with a few tokens' routes, and that of all of them far less."""
    pools: dict[tuple[int, str], list[Pair]] = defaultdict(list)
    for each in pairs:
        pools[each.rank, _EXPERT_NUMBER.sub("*", each.module)].append(each)
    return [
        Pair(*key, np.hstack([x.base for x in pool]), np.hstack([x.candidate for x in pool]))
        for key, pool in pools.items()
    ]


def _common_factor(pairs: list[Pair]) -> float:
    """What clipping or loss scaling does to all layers. It is 1 if a quarter of them say so."""
    ratios = [math.hypot(*each.candidate) / math.hypot(*each.base) for each in pairs]
    if 4 * sum(abs(ratio - 1) <= _NEAR for ratio in ratios) >= len(ratios):
        return 1.0
    return statistics.median_high(ratios) or 1.0


def _routed(run: View) -> set[str]:
    """Experts and their routers."""
    layers = run.audit.layers
    names = {x.module for x in layers if x.maps_to_experts or "expert" in x.module}
    names |= {gemm.module for gemm in run.audit.gemms if gemm.groups > 1 and gemm.module}
    return {_EXPERT_NUMBER.sub("*", name) for name in names}
