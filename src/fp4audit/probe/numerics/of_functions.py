"""Compares a layer that is one autograd.Function with the exact products, at its edges."""

from typing import Any

import torch

from ..instruments.gemms import Call
from ..operands.aten import TorchGemm
from ..operands.functions import Edges, Gradients, unwrapped
from .comparison import Figures, Result, Side, compare, distance, drift, exact_product
from .emulation import RECIPES, Scheme
from .samples import Sample, UnseenError, as_matrix, cut, sample_of, spread

_INPUT, _WEIGHT, _GRADIENT = range(3)  # the seeds of their samples
_BLOCK = 128
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class FunctionComparison:
    """Of one layer. `calls` tells how each of its passes is quantized."""

    def __init__(self, calls: dict[str, Call]) -> None:
        self._calls = calls
        self._product: Any = None  # as the Fprop kernel wrote it
        self._cast_input: Any = None  # and as it was given

    def keep_product(self, operands: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            return
        matrix = as_matrix(result)
        rows = spread(matrix.shape[0], _INPUT, 1, result.device)
        columns = spread(matrix.shape[1], _WEIGHT, self._run(), result.device)
        self._product = matrix[rows[:, None], columns].float()
        if isinstance(operands, TorchGemm) and (cast := operands.a).dtype in _FP8:
            self._cast_input = as_matrix(cast).view(torch.uint8)[rows].view(cast.dtype).float()

    def samples(self, x: Any, weight: Any) -> list[Sample]:
        return [sample_of(unwrapped(x), _INPUT), sample_of(unwrapped(weight), _WEIGHT, self._run())]

    def fprop(self, inputs: Sample, weight: Sample, edges: Edges, y: Any) -> list[Figures]:
        (left, right), bias = self._sides("fprop", inputs, weight), edges.bias
        base = 0.0 if bias is None else unwrapped(bias)[right.slab.index].float()
        figures = self._compare(left, right, y, base)
        product, self._product, exact = self._product, None, exact_product(left, right)
        if product is not None and product.shape == exact.shape:
            errors = distance(product, exact), distance(product - base, exact)
            figures["kernel_error"] = torch.minimum(*errors)
        cast, self._cast_input = self._cast_input, None
        if cast is not None and cast.shape == inputs.rows.values.shape:
            figures["reordered"] = _reordered(inputs.rows.values.float(), cast)
        if not edges.is_proved:
            figures["unproved"] = exact.new_ones(())
        return [figures]

    def backward(self, pass_: str, other: Sample, gradients: Gradients) -> list[Figures]:
        """`other` is the weight for Dgrad, and the input for Wgrad."""
        if (result := gradients.input if pass_ == "dgrad" else gradients.weight) is None:
            raise UnseenError("hidden")
        gradient = sample_of(unwrapped(gradients.output), _GRADIENT)
        return [self._compare(*self._sides(pass_, gradient, other), result)]

    def _compare(self, left: Side, right: Side, result: Any, base: Any = 0.0) -> Figures:
        result = unwrapped(result)
        if left.slab.values.shape[1] != right.slab.values.shape[1]:
            raise UnseenError("hidden")
        written = Result(cut(result, left.slab, right.slab), result.dtype, base)
        figures = compare(left, right, written, knows_scales=False)
        if left.scheme.scale == "fp32":
            figures["drift"] = drift(left, right)
        if (call := self._calls.get("fprop")) and call.backend == "triton":
            # Its scales may be finer than the emulated ones, and flush less.
            return {key: x for key, x in figures.items() if not key.startswith(("left", "right"))}
        return figures

    def _sides(self, pass_: str, left: Sample, right: Sample) -> tuple[Side, Side]:
        call = self._calls[pass_]
        # torchao applies row-wise scales after the GEMM where that is faster.
        schemes = _schemes(call._replace(scaling=self._calls.get("fprop", call).scaling), pass_)
        left_slab = left.columns if pass_ == "wgrad" else left.rows
        right_slab = right.rows if pass_ == "fprop" else right.columns
        return Side(left_slab, left.amax, schemes[0]), Side(right_slab, right.amax, schemes[1])

    def _run(self) -> int:
        call = self._calls.get("fprop")
        return (_schemes(call, "fprop")[1].block[0] or 1) if call else 1


def _reordered(values: Any, cast: Any) -> Any:
    """The share of neighbours whose sizes have changed places. No cast does that, at any scale."""
    before, after = (each[:, ::2].abs() - each[:, 1::2].abs() for each in (values, cast))
    return (before.sign() * after.sign() < 0).float().mean()


def _schemes(call: Call, pass_: str) -> tuple[Scheme, Scheme]:
    if call.precision == "nvfp4":
        return RECIPES["nvfp4"][pass_]
    # A layer may hand its kernel the gradient first or second, and only gradients are E5M2.
    elements = call.operands.split(" x ")
    left, right = sorted(elements, reverse=True) if pass_ != "fprop" else elements
    if not {left, right} <= {"e2m1", "e4m3", "e5m2"}:
        raise UnseenError("scheme")
    if call.precision.startswith("mx"):
        return Scheme(left, (1, 32), "pow2"), Scheme(right, (1, 32), "pow2")
    if call.scaling == "block":
        return Scheme(left, (1, _BLOCK)), Scheme(right, (1 if pass_ == "wgrad" else _BLOCK, _BLOCK))
    block = (1, 0) if call.scaling == "row-wise" else (0, 0)
    return Scheme(left, block), Scheme(right, block)
