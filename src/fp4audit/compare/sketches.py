"""Pairs the sketches of two runs, in the last step in which they had the same weights and data.

probe/instruments/sketches.py writes them.
"""

import base64
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp4audit.audit.model import Audit, Sketch
from fp4audit.errors import InputError
from fp4audit.probe.events import DELAYED_SCALING_STEPS

Vector = NDArray[np.float64]
# Rounding to NVFP4 moves a weight by a tenth, and another seed by 1.4.
_QUANTIZED_DIFFERENCE = 0.2
# One layer's weights may differ by so many times the limit for the median one.
_WORST_TIMES = 10


class Pair(NamedTuple):
    """The gradients of one layer on one rank."""

    rank: int
    module: str
    base: Vector
    candidate: Vector


class Paired(NamedTuple):
    step: int | None
    pairs: list[Pair]
    left_out: list[str]  # layers that only one run has, or that the runs cut up differently
    refusals: list[str]  # why no later step would do, from the earliest on


class _Layer(NamedTuple):
    places: str
    gradient: Vector
    is_quantized: bool
    weights: Vector
    data: str | None


_Step = dict[tuple[int, str], _Layer]  # by rank and module, in the order of their first call


def paired(base: Audit, candidate: Audit, max_weight_difference: float) -> Paired:
    runs = _steps(base), _steps(candidate)
    steps = sorted(runs[0].keys() & runs[1].keys())
    is_delayed = _has_delayed_scales(base) or _has_delayed_scales(candidate)
    refusals: list[str] = []
    for step in reversed(steps):
        old, new = runs[0][step], runs[1][step]
        keys = [key for key in old if key in new and old[key].places == new[key].places]
        if not keys:
            refusal = "the runs share no layer of one name and shape"
        elif is_delayed and step < DELAYED_SCALING_STEPS:
            refusal = "delayed scaling has not found its scales"
        elif not all(np.isfinite(run[key].gradient).all() for run in (old, new) for key in keys):
            refusal = "some are not finite"
        else:
            differences = [_weight_difference(runs, step, key) for key in keys]
            refusal = _of_data(old, new) or _of_weights(differences, max_weight_difference)
        if not refusal:
            pairs = [Pair(*key, old[key].gradient, new[key].gradient) for key in keys]
            alone = {module for _, module in old | new} - {module for _, module in keys}
            return Paired(step, pairs, sorted(alone), refusals)
        refusals.insert(0, f"in step {step}, {refusal}")
    return Paired(None, [], [], refusals)


def _has_delayed_scales(audit: Audit) -> bool:
    """FP8 attention has some under current scaling too."""
    is_in_gemms = any(gemm.scaling == "delayed" for gemm in audit.gemms)
    return is_in_gemms or any(each.fp8 for each in audit.attention)


def _of_data(old: _Step, new: _Step) -> str:
    # Only a pipeline's first stage is given the data. Its ranks begin with the same layer.
    firsts = {key[0]: key for key in reversed(old) if key in new}
    entry = firsts[min(firsts)][1]
    digests = [(old[key].data, new[key].data) for key in firsts.values() if key[1] == entry]
    if not all(map(all, digests)):
        return "it is not known whether the runs saw the same data"
    is_same = all(one == other for one, other in digests)
    return "" if is_same else "the runs saw different data, or different masks of dropout"


def _of_weights(differences: list[float], limit: float) -> str:
    median, worst = statistics.median(differences), max(differences)
    if median <= limit and worst <= _WORST_TIMES * limit:
        return ""
    return f"the weights differ, by {median:.1%} in the median layer and {worst:.1%} at most"


def _weight_difference(
    runs: tuple[dict[int, _Step], ...], step: int, key: tuple[int, str]
) -> float:
    old, new = (run[step][key] for run in runs)
    difference = _distance(old.weights, new.weights)
    if difference > _QUANTIZED_DIFFERENCE or not (old.is_quantized or new.is_quantized):
        return difference
    # Rounding hides how far they have parted. That is about as far as either has moved, at most.
    starts = [(run[1][key], run[step][key]) for run in runs if key in run.get(1, ())]
    return min((_distance(a.weights, b.weights) for a, b in starts), default=difference)


def _distance(one: Vector, other: Vector) -> float:
    size = max(math.hypot(*one), math.hypot(*other))
    is_sound = len(one) == len(other) and np.isfinite(one - other).all()
    return math.dist(one, other) / (size or 1) if is_sound else math.inf


def _steps(audit: Audit) -> dict[int, _Step]:
    steps: dict[int, _Step] = defaultdict(dict)
    for each in audit.sketches:
        places, gradient = _decoded(each, each.gradient, "i1")
        kind, weights = _decoded(each, each.weights, "<i2")
        layer = _Layer(f"{places} {len(gradient)}", gradient, kind != "plain", weights, each.data)
        steps[each.step][each.rank, each.module] = layer
    return dict(steps)


def _decoded(sketch: Sketch, text: str, element: str) -> tuple[str, Vector]:
    try:
        kind, scale, sums = text.split(" ")
        return kind, np.frombuffer(base64.b64decode(sums), element) * np.float64(scale)
    except ValueError as error:
        raise InputError(f"the sketch of {sketch.module} is damaged: {error}") from error
