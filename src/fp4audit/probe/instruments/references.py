"""Times the job's own shapes, so that a speedup or a fallback's cost is measured, not estimated."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..backends.recipes import describe_recipe, recipe_name
from ..events import Reference
from ..layers.owners import LINEAR
from ..record import Record
from ..timing.linear_passes import Operands, te_passes, torch_passes
from ..timing.timer import Passes, time_interleaved
from .gemms import Gemms

# No shape is begun after this. The last may take half as long again, to compile its casts.
BUDGET_S = 1.0
_BITS = {"nvfp4": 4, "mxfp4": 4, "mxfp8": 8, "fp8": 8}
# Every recipe takes dimensions that are multiples of this.
_ALIGNMENT = 32
# Operands, results and quantized copies, and as much again to spare, over the operands alone.
_MEMORY_FACTOR = 6


class _Reference(NamedTuple):
    quantized: bool
    shape: tuple[int, int, int]
    passes: Callable[[Operands], Passes]


def time_references(gemms: Gemms, record: Record) -> None:
    """Time the traced shapes. A failure is only a note: references never decide a verdict."""
    deadline = time.monotonic() + BUDGET_S
    with _noting_errors(record, "Some shapes have no reference"):
        for reference in _wanted(gemms):
            title = "low-precision" if reference.quantized else "BF16"
            lack = f"Some shapes have no {title} reference"
            if time.monotonic() > deadline:
                record.note(f"{lack}: time ran out.")
            elif not _fits_in_memory(*reference.shape):
                record.note(f"{lack}: memory was short.")
            else:
                with _noting_errors(record, lack):
                    _time(reference, record)


@contextmanager
def _noting_errors(record: Record, lack: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.note(lack, error)


def _wanted(gemms: Gemms) -> Iterator[_Reference]:
    """BF16 for what ran low, then the job's recipe for what ran above it; the largest first."""
    shapes: dict[tuple[int, int, int], set[int]] = {}
    for call, forward, _ in gemms.traced:
        if forward.layer.kind == LINEAR and call.groups == 1:
            bits = shapes.setdefault((forward.tokens, forward.k, forward.n), set())
            bits.add(_BITS.get(call.precision, 16))
    by_size = sorted(shapes, key=math.prod, reverse=True)
    for shape in by_size:
        if min(shapes[shape]) < 16:
            yield _Reference(False, shape, torch_passes)
    if (recipe := _lowest_recipe(gemms)) is None:
        return
    passes = functools.partial(te_passes, recipe=recipe, with_casts=True)
    # The last layer is most often the output head, which is large and high by design.
    linear = [layer for layer in gemms.layers.all if layer.kind == LINEAR]
    inner = {(layer.in_features, layer.out_features) for layer in linear[:-1]}
    for shape in by_size:
        fell_back = max(shapes[shape]) > _bits_of(recipe)
        if fell_back and shape[1:] in inner and not any(size % _ALIGNMENT for size in shape):
            yield _Reference(True, shape, passes)


def _time(reference: _Reference, record: Record) -> None:
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        work = {reference.shape: reference.passes(Operands.random(*reference.shape))}
        (passes,) = time_interleaved(work).values()
    times = {name: samples.gpu_us for name, samples in passes.items()}
    record.write(Reference(reference.shape, reference.quantized, times))


def _lowest_recipe(gemms: Gemms) -> Any:
    """The job's own recipe object, with its options. Transformer Engine keeps each one it saw."""
    module = sys.modules.get("transformer_engine.pytorch.quantization")
    manager = getattr(module, "FP8GlobalStateManager", None)
    regions = getattr(getattr(manager, "quantization_state", manager), "autocast_arguments", {})
    # It also keeps a default recipe for each region that was switched off.
    in_force = {forward.scope.recipe for _, forward, _ in gemms.traced}
    used = [recipe for recipe, *_ in regions.values() if recipe_name(recipe.__class__) in in_force]
    return min(filter(_bits_of, used), key=_bits_of, default=None)


def _bits_of(recipe: Any) -> int:
    """The width of a recipe's operands; 0 for one of no single precision, such as a custom one."""
    described = describe_recipe(recipe)
    return _BITS.get(described.precision or "", 0) if described else 0


def _fits_in_memory(tokens: int, k: int, n: int) -> bool:
    operands = 2 * (tokens * k + k * n + tokens * n)
    free = torch.cuda.mem_get_info()[0]
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return bool(_MEMORY_FACTOR * operands < free + cached)
