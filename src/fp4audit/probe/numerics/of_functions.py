"""Compares a layer that is one autograd.Function with the exact products, at its edges."""

from typing import Any, NamedTuple

import torch

from ..instruments.gemms import Call
from ..operands.aten import TorchGemm
from ..operands.functions import Edges, Gradients, unwrapped
from ..operands.te import largest_groups
from .comparison import Figures, Result, Side, compare, distance, drift, exact_product
from .emulation import RECIPES, Scheme
from .samples import GRADIENT, INPUT, WEIGHT, Sample, UnseenError, as_matrix, cut, sample_of, spread

_BLOCK = 128
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Part(NamedTuple):
    """An ordinary GEMM: a whole layer, or one expert and its tokens."""

    expert: int | None = None
    tokens: slice = slice(None)
    is_flipped: bool = False  # the weight is stored as (in, out)

    def of_tokens(self, tensor: Any) -> Any:
        return as_matrix(unwrapped(tensor))[self.tokens]

    def of_weight(self, tensor: Any) -> Any:
        matrix = unwrapped(tensor) if self.expert is None else unwrapped(tensor)[self.expert]
        return matrix.T if self.is_flipped else matrix


class _Kernel(NamedTuple):
    """What a part's Fprop kernel wrote, and the input as it was given that."""

    part: Part
    product: Any = None
    cast_input: Any = None


class Sampled(NamedTuple):
    kernel: _Kernel
    inputs: Sample
    weight: Sample


class FunctionComparison:
    """Of one layer. `calls` tells how each of its passes is quantized."""

    def __init__(self, calls: dict[str, Call]) -> None:
        self.calls = calls
        self._kernels: list[_Kernel] = []  # of the latest Fprop
        self._tokens = 0
        self._signs: Any = None  # of a corner of the busiest expert's cast weight

    def keep_product(self, operands: Any, result: Any) -> None:
        self._kernels, self._signs, parts = [], None, [Part()]
        if not isinstance(result, torch.Tensor):
            return
        is_fp8 = isinstance(operands, TorchGemm) and operands.a.dtype in _FP8
        if isinstance(operands, TorchGemm) and operands.b.dim() == 3:
            groups = list(operands.groups())
            busiest = largest_groups([tokens.stop - tokens.start for tokens in groups])
            parts = [Part(expert, groups[expert]) for expert in busiest]
            if is_fp8 and parts:
                self._signs = operands.b[parts[0].expert, :_BLOCK, :_BLOCK].float().sign()
        self._tokens = result.shape[:-1].numel()
        for part in parts:
            matrix, cast = part.of_tokens(result), None
            rows = spread(matrix.shape[0], INPUT, 1, result.device)
            columns = spread(matrix.shape[1], WEIGHT, self._run(), result.device)
            if is_fp8:
                codes = part.of_tokens(operands.a).view(torch.uint8)
                cast = codes[rows].view(operands.a.dtype).float()
            self._kernels.append(_Kernel(part, matrix[rows[:, None], columns].float(), cast))

    def parts(self, x: Any, weight: Any) -> list[Sampled]:
        kernels, self._kernels = self._kernels or [_Kernel(Part())], []
        x, weight = unwrapped(x), unwrapped(weight)
        if (weight.dim() == 3) != (kernels[0].part.expert is not None):
            raise UnseenError("experts")
        if weight.dim() == 3:
            if x.shape[:-1].numel() != self._tokens:  # the Function pads its groups itself
                raise UnseenError("experts")
            is_flipped = self._is_flipped(weight[kernels[0].part.expert], x.shape[-1])
            kernels = [k._replace(part=k.part._replace(is_flipped=is_flipped)) for k in kernels]
        return [
            Sampled(
                each,
                sample_of(each.part.of_tokens(x), INPUT),
                sample_of(each.part.of_weight(weight), WEIGHT, self._run()),
            )
            for each in kernels
        ]

    def fprop(self, parts: list[Sampled], edges: Edges, y: Any) -> list[Figures]:
        return [self._fprop(each, edges, y) for each in parts]

    def backward(self, pass_: str, parts: list[Sampled], gradients: Gradients) -> list[Figures]:
        if (result := gradients.input if pass_ == "dgrad" else gradients.weight) is None:
            raise UnseenError("hidden")
        found = []
        for (part, *_), inputs, weight in parts:
            gradient = sample_of(part.of_tokens(gradients.output), GRADIENT)
            other, of = (weight, part.of_tokens) if pass_ == "dgrad" else (inputs, part.of_weight)
            found.append(self._compare(pass_, *self._sides(pass_, gradient, other), of(result)))
        return found

    def _fprop(self, sampled: Sampled, edges: Edges, y: Any) -> Figures:
        (part, product, cast), inputs, weight = sampled
        (left, right), bias = self._sides("fprop", inputs, weight), edges.bias
        base = 0.0 if bias is None else unwrapped(bias)[right.slab.index].float()
        figures = self._compare("fprop", left, right, part.of_tokens(y), base)
        exact = exact_product(left, right)
        if product is not None and product.shape == exact.shape:
            errors = distance(product, exact), distance(product - base, exact)
            figures["kernel_error"] = torch.minimum(*errors)
        if cast is not None and cast.shape == inputs.rows.values.shape:
            figures["reordered"] = _reordered(inputs.rows.values.float(), cast)
        if not edges.is_proved:
            figures["unproved"] = exact.new_ones(())
        return figures

    def _is_flipped(self, matrix: Any, inputs: int) -> bool:
        if len(matrix) != matrix.shape[1]:
            return len(matrix) == inputs
        # Of a square weight, only the cast that the kernel read can tell.
        if self._signs is None:
            raise UnseenError("experts")
        corner = matrix[:_BLOCK, :_BLOCK].float().sign()
        return bool((self._signs * (corner - corner.T)).sum() > 0)

    def _compare(
        self, pass_: str, left: Side, right: Side, result: Any, base: Any = 0.0
    ) -> Figures:
        if left.slab.values.shape[1] != right.slab.values.shape[1]:
            raise UnseenError("hidden")
        written = Result(cut(result, left.slab, right.slab), result.dtype, base)
        figures = compare(left, right, written, knows_scales=False)
        if left.scheme.scale == "fp32":
            figures["drift"] = drift(left, right)
        if (call := self.calls.get("fprop")) and call.backend == "triton":
            # Its scales may be finer than the emulated ones, and flush less.
            return {key: x for key, x in figures.items() if not key.startswith(("left", "right"))}
        return figures

    def _sides(self, pass_: str, left: Sample, right: Sample) -> tuple[Side, Side]:
        call = self.calls[pass_]
        # torchao applies row-wise scales after the GEMM where that is faster.
        schemes = _schemes(call._replace(scaling=self.calls.get("fprop", call).scaling), pass_)
        left_slab = left.columns if pass_ == "wgrad" else left.rows
        right_slab = right.rows if pass_ == "fprop" else right.columns
        return Side(left_slab, left.amax, schemes[0]), Side(right_slab, right.amax, schemes[1])

    def _run(self) -> int:
        call = self.calls.get("fprop")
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
