"""Times a workload on the GPU. One failure costs only its own shape, recipe and mode."""

import functools
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
import transformer_engine
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as te_recipes

from fp4audit import __version__
from fp4audit.bench.alignment import cautions
from fp4audit.bench.autocast_passes import autocast_passes
from fp4audit.bench.kernel_witness import launched_kernels
from fp4audit.bench.recipes import AUTOCAST, BF16, PASSES, RECIPES, bits_of
from fp4audit.bench.record import Measurement, Record, Shape, Timing, Workload
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import BITS
from fp4audit.probe.timing.linear_passes import Operands, te_passes
from fp4audit.probe.timing.timer import Passes, run_once, time_interleaved
from fp4audit.wording import say

_BURST_S = 0.03
# A card needs sustained load to sink to the clock that its power cap allows.
_WARMUP_S = 0.5
_LONGEST_PROBLEM = 200


class _TimedPass(NamedTuple):
    """One pass of a measurement."""

    measurement: Measurement
    name: str
    run: Callable[[int], object]

    @property
    def burst(self) -> tuple[str, bool]:
        """Names its burst. Forward and backward each get one, as in training each sets a clock."""
        return self.measurement.recipe, self.name == "fprop"

    @property
    def key(self) -> str:
        return f"{self.measurement.mode} {self.name}"


def measure(
    workload: Workload, recipes: Sequence[str], modes: Sequence[str], rounds: int
) -> Iterator[Record]:
    """Times a workload, and yields the record after each shape in case the run is cut short."""
    record = Record(
        workload,
        gpu=torch.cuda.get_device_name(),
        versions={
            "fp4audit": __version__,
            "torch": str(torch.__version__),
            "transformer_engine": transformer_engine.__version__,
            "cuda": str(torch.version.cuda),
        },
        created=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        left_out={recipe: reason for recipe in recipes if (reason := _unsupported(recipe))},
    )
    # A full collection of torch's objects would stall the host in the middle of a sample.
    gc.freeze()
    usable = [recipe for recipe in recipes if recipe not in record.left_out]
    for shape in workload.shapes:
        say(f"timing {shape.name}")
        planned = [
            Measurement(shape.name, recipe, mode, problem=_refusal(shape, recipe))
            for mode in modes
            for recipe in ([BF16] if shape.kept_high else usable)
        ]
        is_warm = any(measurement.passes for measurement in record.measurements)
        record.measurements += planned
        try:
            _measure_shape(shape, planned, rounds, 0 if is_warm else _WARMUP_S)
        except Exception as error:
            for measurement in planned:
                measurement.problem = measurement.problem or _describe(error)
        yield record


def _unsupported(recipe: str) -> str | None:
    question = RECIPES[recipe].te_support
    is_supported, reason = getattr(te, question)(return_reason=True) if question else (True, None)
    return None if is_supported else reason


def _refusal(shape: Shape, recipe: str) -> str | None:
    return next((c.message for c in cautions(shape) if c.raises and recipe in c.recipes), None)


def _measure_shape(shape: Shape, planned: list[Measurement], rounds: int, warmup_s: float) -> None:
    operands = Operands.random(shape.tokens, shape.inputs, shape.outputs, shape.experts)
    timed: list[_TimedPass] = []
    for measurement in planned:
        try:
            passes = {} if measurement.problem else _tried_passes(operands, measurement)
            timed += (_TimedPass(measurement, name, run) for name, run in passes.items())
        except Exception as error:
            measurement.problem = _describe(error)
    # A power-capped card's clock follows the last tens of milliseconds, so like work stands
    # together. A recipe's modes share a burst, which leaves only the casts as their difference.
    timed.sort(key=lambda each: (-bits_of(each.measurement.recipe), each.name != "fprop"))
    work: dict[Hashable, dict[str, Callable[[int], object]]] = defaultdict(dict)
    for each in timed:
        work[each.burst][each.key] = each.run
    results = time_interleaved(work, rounds, _BURST_S, warmup_s)
    for each, kernel in zip(timed, _gemm_kernels(timed), strict=True):
        if each.name in PASSES:
            samples = results[each.burst][each.key]
            rounded = [[round(us, 2) for us in burst] for burst in samples.rounds]
            each.measurement.passes[each.name] = Timing(rounded, round(samples.host_us, 1), *kernel)


def _tried_passes(operands: Operands, measurement: Measurement) -> Passes:
    class_name = RECIPES[measurement.recipe].te_class
    recipe = getattr(te_recipes, class_name)() if class_name else None
    if measurement.mode == AUTOCAST:
        passes = autocast_passes(operands, recipe)
    else:
        passes = te_passes(operands, recipe, with_casts=False)
    run_once(passes)
    return passes


def _gemm_kernels(timed: list[_TimedPass]) -> list[tuple[str | None, str | None]]:
    """Each one's kernel and its precision. Without a profiler the times stand, unconfirmed."""
    try:
        launched = launched_kernels([functools.partial(each.run, 1) for each in timed])
    except (RuntimeError, AssertionError):
        launched = [[] for _ in timed]
    classify = Classifier().classify
    kernels = []
    for names in launched:
        name = next((name for name in names if classify(name).is_gemm), None)
        precision = classify(name).precision if name else None
        kernels.append((name, precision if precision in BITS else None))
    return kernels


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in text:
        return "does not fit in the GPU's memory"
    return f"{type(error).__name__}: {text}"[:_LONGEST_PROBLEM]
