"""Samples one GEMM of Transformer Engine: its result, and the originals of its operands."""

from typing import Any

import torch

from ..backends.te_storage import is_grouped_tensor, is_quantized, read_operand, storage_of
from ..layers.owners import Layer
from ..layers.tape import Forward
from ..layers.weights import weight_of
from ..operands.tap import Tap
from ..operands.te import (
    Product,
    TeGemm,
    first_member,
    largest_groups,
    run_of,
    scheme_of,
    shares_memory,
)
from .comparison import Figures, Result, Side, staleness
from .decoding import copies, decoded, values_and_scales
from .emulation import hadamard
from .sampled_call import SampledCall
from .samples import GRADIENT, INPUT, WEIGHT, Slab, UnseenError, as_matrix, sample_of, spread


class TeSampler:
    """Is made before the GEMM runs, since a Wgrad adds to its output."""

    def __init__(self, tap: Tap, forward: Forward, pass_: str, gemm: TeGemm) -> None:
        self.of_weight: Figures = {}  # how far a kept copy of it lags
        self._originals, self._forward, self._pass, self._gemm = tap.originals, forward, pass_, gemm
        given, self._products = gemm.given, gemm.products
        if gemm.is_grouped:
            self._products = [gemm.products[group] for group in largest_groups(gemm.sizes)]
        self._before = {
            product.group: tap.quietly(self._sampled_output, product)
            for product in self._products
            if given["accumulate"] and is_quantized(product.left)
        }

    def calls(self, result: Any) -> list[SampledCall]:
        """One for each group that stands for the layer."""
        given = self._gemm.given
        # cuBLASMp gathers into a buffer of its own.
        if getattr(given.get("comm_overlap"), "with_cublasmp", bool)():
            raise UnseenError("overlapped")
        if self._gemm.reduces:
            result = self._gemm.alone()
        if given["gelu"] and not self._gemm.is_grouped:
            raise UnseenError("epilogue")
        return [self._sample(each, self._gemm.output(each, result)) for each in self._products]

    def _sampled_output(self, product: Product) -> Any:
        if self._pass != "wgrad" and self._originals.get(product.right) is None:
            self._find_weight(self._forward.layer, product)
        rows = self._index(product.left, self._pass == "wgrad", GRADIENT)
        columns = self._index(product.right, self._pass != "fprop", INPUT)
        return _cut(self._gemm.output(product), rows, columns)

    def _sample(self, product: Product, output: Any) -> SampledCall:
        pass_, given = self._pass, self._gemm.given
        if pass_ != "wgrad" and self._originals.get(product.right) is None:
            self._find_weight(self._forward.layer, product)
        if pass_ == "dgrad" and (pair := copies(product.right)):
            rows = spread(len(pair[0]), WEIGHT, 1, pair[0].device)
            self._note("outdated", (pair[0][rows] != pair[1][rows]).float().mean())
        left = self._side(product.left, pass_ == "wgrad", GRADIENT)
        right = self._side(product.right, pass_ != "fprop", INPUT)
        # On one operand alone the transform is a fault, which the emulation must not copy.
        has = left.scheme.hadamard and pass_ == "wgrad", right.scheme.hadamard and pass_ != "fprop"
        mixed = all(has)
        left, right = (x._replace(scheme=x.scheme._replace(hadamard=mixed)) for x in (left, right))
        # A Wgrad is handed the bias only to work out its gradient.
        bias = first_member(product.bias)
        has_bias = bias is not None and not given["grad"] and bias.numel()
        base = bias.flatten()[right.slab.index].float() if has_bias else 0.0
        if given["accumulate"]:
            if (before := self._before.get(product.group)) is None:
                raise UnseenError("epilogue")
            base = base + before * (1.0 if given.get("beta") is None else given["beta"])
        values, alpha = _cut(output, left.slab.index, right.slab.index), given.get("alpha", 1.0)
        if storage_of(output):
            self._originals.keep(output, sample_of(_dequantized(output), INPUT))
            result = Result(values, torch.float32, base, alpha, scheme_of(output))
        else:
            result = Result(values, output.dtype, base, alpha)
        may_drift = left.scheme.block == (0, 0) and not given.get("split")
        return SampledCall(left, right, result, any(has) and not mixed, may_drift)

    def _find_weight(self, layer: Layer, product: Product) -> None:
        """Keep the original of a weight that this step has not cast, and judge any cached copy."""
        used, weight = product.right, weight_of(layer, product.group)
        if is_grouped_tensor(used):
            raise UnseenError("experts")
        run = run_of(used)
        if storage_of(weight) and shares_memory(weight, used):
            self._originals.keep(used, sample_of(_dequantized(used), WEIGHT, run))
            return
        if weight is None or storage_of(weight) or weight.shape != read_operand(used)[1:]:
            raise UnseenError("hidden")
        self._originals.keep(used, sample_of(weight, WEIGHT, run))
        if self._pass == "fprop":
            side = self._side(used, False, WEIGHT)
            cached = values_and_scales(used, side.slab.index, False)
            for name, value in staleness(side, *cached).items():
                self._note(name, value)

    def _note(self, name: str, value: Any) -> None:
        self.of_weight[name] = torch.fmax(value, self.of_weight.get(name, value))

    def _index(self, quantized: Any, by_column: bool, seed: int) -> Any:
        _, rows, columns = read_operand(quantized)
        sample = self._originals.get(quantized)
        if sample is None or sample.shape[1] != columns:
            # FP8 attention hands its neighbours tensors that never exist in high precision.
            if not (self._forward.scope.fp8_attention and hasattr(quantized, "_scale_inv")):
                raise UnseenError("experts" if is_grouped_tensor(quantized) else "hidden")
            return spread(columns if by_column else rows, seed, 1, quantized._scale_inv.device)
        if by_column or sample.shape[0] == rows:
            return (sample.columns if by_column else sample.rows).index
        return sample.rows.index + (sample.part or 0) * sample.shape[0]

    def _side(self, quantized: Any, by_column: bool, seed: int) -> Side:
        scheme, (_, rows, columns) = scheme_of(quantized), read_operand(quantized)
        sample, scale = self._originals.get(quantized), getattr(quantized, "_scale_inv", None)
        index = self._index(quantized, by_column, seed)
        if sample is None or sample.shape[1] != columns:
            values = decoded(quantized, index, by_column)
            return Side(Slab(index, values), values.abs().max(), scheme, scale)
        values, amax = (sample.columns if by_column else sample.rows).values, sample.amax
        if sample.shape[0] != rows and sample.part is None:
            raise UnseenError("hidden")
        if sample.shape[0] != rows and by_column:
            # The peers' tokens count as they arrived. Each peer judges its own casts.
            own, values = values, decoded(quantized, index, by_column)
            values = hadamard(values, inverse=True) if scheme.hadamard else values
            values.narrow(1, sample.part * own.shape[1], own.shape[1]).copy_(own)
            amax = torch.maximum(amax, values.abs().max())
        return Side(Slab(index, values), amax, scheme, scale)


def _cut(output: Any, rows: Any, columns: Any) -> Any:
    if storage_of(output):
        return decoded(output, rows, False)[:, columns]
    return as_matrix(output)[rows[:, None], columns].float()


def _dequantized(quantized: Any) -> Any:
    try:
        return quantized.dequantize()
    except (NotImplementedError, ValueError) as error:  # it has only its column-wise copy
        raise UnseenError("hidden") from error
