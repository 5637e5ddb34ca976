"""The memory that two runs took, and the saving that their formats' bytes predict."""

from dataclasses import dataclass

from fp4audit.audit.model import Gemm, Layer
from fp4audit.compare.results import Memory, Peak
from fp4audit.compare.runs import View
from fp4audit.figures.costs import by_layer
from fp4audit.precision import is_low

_HIGH_BYTES = 2
# For one element in one direction, with its share of a scale.
_BYTES = {"fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16, "mxfp4": 0.5 + 1 / 32}
_BLOCK_SCALE_BYTES = 4 / 128


@dataclass
class _Held:
    """The bytes that a run's linear layers hold when the forward pass ends."""

    weights: float = 0.0
    weight_copies: float = 0.0
    quantized_inputs: float = 0.0
    high_inputs: float = 0.0
    gradients: float = 0.0  # these come later, as the copies and inputs go


def memory(base: View, candidate: View, same_shapes: bool) -> Memory:
    meters = {
        "allocator": (base.rank.allocator_peak_bytes, candidate.rank.allocator_peak_bytes),
        "NVML": (base.rank.nvml_peak_bytes, candidate.rank.nvml_peak_bytes),
    }
    peaks = tuple(Peak(meter, old, new) for meter, (old, new) in meters.items() if old and new)
    before, after = _held(base), _held(candidate)
    if not (same_shapes and before.weights and after.weights):
        return Memory(peaks, None, None)
    weights = before.weights + before.weight_copies - after.weights - after.weight_copies
    inputs = (
        before.quantized_inputs + before.high_inputs - after.quantized_inputs - after.high_inputs
    )
    may_be_sharded = (base.audit.run.world_size or 1) > 1
    least = min(_least_saving(before, after, may_be_sharded), weights + inputs)
    return Memory(peaks, round(weights), round(inputs), round(least))


def _least_saving(before: _Held, after: _Held, may_be_sharded: bool) -> float:
    """What a peak must show even if all that an audit cannot see goes against it."""
    weights = before.weights - after.weights
    # A 16-bit input may be kept anyway, by the operation that made it.
    passing = before.quantized_inputs - after.quantized_inputs
    copies = before.weight_copies - after.weight_copies
    if may_be_sharded:
        weights, copies = min(weights, 0.0), min(copies, 0.0)
    # Once the forward pass holds less than the gradients will, they set the peak.
    above_gradients = before.weight_copies + before.quantized_inputs - before.gradients
    return weights + min(passing + copies, max(above_gradients, 0.0))


def _held(run: View) -> _Held:
    held = _Held()
    layers = {layer.module: layer for layer in run.audit.layers if layer.rank == run.rank.rank}
    # Only on Blackwell's data-centre parts does one per-tensor FP8 copy serve both directions.
    has_any_layout = (run.audit.run.compute_capability or "").startswith("10.")
    for _, module, gemms in by_layer(run.gemms):
        if module in layers and layers[module].kind == "linear":
            _add_layer(held, layers[module], {gemm.pass_: gemm for gemm in gemms}, has_any_layout)
    return held


def _add_layer(held: _Held, layer: Layer, passes: dict[str, Gemm], has_any_layout: bool) -> None:
    fprop, dgrad, wgrad = (passes.get(name) for name in ("fprop", "dgrad", "wgrad"))
    if fprop is None or not (fprop.m and fprop.k and fprop.n):
        return
    elements = fprop.groups * fprop.k * fprop.n
    is_per_tensor = fprop.executed == "fp8" and fprop.scaling != "block"
    has_transpose = _bytes(dgrad) > 0 and not (is_per_tensor and has_any_layout)
    quantized = elements * _bytes(fprop) * (2 if has_transpose else 1)
    is_primary = layer.quantized_weight and quantized > 0
    held.weights += quantized if is_primary else elements * _HIGH_BYTES
    held.gradients += elements * _HIGH_BYTES if wgrad else 0
    if "recompute" in passes or not (dgrad or wgrad):
        return
    held.weight_copies += 0 if is_primary or not _bytes(dgrad) else quantized
    if _bytes(wgrad):
        held.quantized_inputs += fprop.m * fprop.k * _bytes(wgrad)
    elif wgrad:
        held.high_inputs += fprop.m * fprop.k * _HIGH_BYTES


def _bytes(gemm: Gemm | None) -> float:
    """The bytes of a quantized element that Transformer Engine keeps for this GEMM, or 0."""
    if gemm is None or gemm.backend != "te" or not is_low(gemm.executed):
        return 0.0
    return 1 + _BLOCK_SCALE_BYTES if gemm.scaling == "block" else _BYTES[gemm.executed]
