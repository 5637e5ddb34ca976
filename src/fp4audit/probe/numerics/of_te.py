"""Compares one GEMM of Transformer Engine with the exact product of its originals."""

import functools
from typing import Any

from ..backends.te_storage import read_operand, storage_of
from ..layers.owners import Layer
from ..layers.weights import matrices
from ..operands.tap import Tap
from ..operands.te import Product, TeGemm, largest_groups, run_of, scheme_of, shares_memory
from .comparison import Figures, Result, Side, compare, drift, staleness
from .samples import Sample, Slab, UnseenError, as_matrix, cut, sample_of


class TeComparison:
    """Is made before the GEMM runs, since a Wgrad adds to its output."""

    def __init__(self, tap: Tap, layer: Layer, pass_: str, gemm: TeGemm) -> None:
        self._originals, self._layer, self._pass = tap.originals, layer, pass_
        self._given, self._products = given, products = gemm
        self._outputs = [given["out"]]
        if products[0].group is not None:
            sizes = [read_operand(product.left).rows for product in products]
            self._products = [products[group] for group in largest_groups(sizes)]
            self._outputs = given["out"]
            if given["single"]:
                self._outputs = tap.quietly(lambda: as_matrix(given["out"][0]).split(sizes)) or []
        self._before = {
            product.group: tap.quietly(self._sampled_output, product)
            for product in self._products
            if given["accumulate"] and given["transpose_b"] and storage_of(product.left)
        }

    def figures(self, result: Any) -> list[Figures]:
        """Those of each group that stands for the layer."""
        given, products = self._given, self._products
        if products and products[0].group is None:
            if given.get("comm_overlap") is not None and not given.get("bulk_overlap"):
                raise UnseenError("overlapped")
            if given["quantizer"] is not None or given["gelu"]:
                raise UnseenError("epilogue")
            return [self._measure(products[0], result[0])]
        return [self._measure(x, self._outputs[x.group or 0]) for x in products if self._outputs]

    def _sampled_output(self, product: Product) -> Any:
        slabs = (self._side(operand, True).slab for operand in (product.left, product.right))
        return cut(self._outputs[product.group or 0], *slabs)

    def _measure(self, product: Product, output: Any) -> Figures:
        layer, pass_, given = self._layer, self._pass, self._given
        left, cached = self._side(product.left, pass_ == "wgrad"), None
        if pass_ != "wgrad" and self._originals.get(product.right) is None:
            cached = self._find_weight(layer, product)
        right = self._side(product.right, pass_ != "fprop")
        # On one operand alone the transform is a fault, which the emulation must not copy.
        has = left.scheme.hadamard and pass_ == "wgrad", right.scheme.hadamard and pass_ != "fprop"
        mixed = all(has)
        left, right = (x._replace(scheme=x.scheme._replace(hadamard=mixed)) for x in (left, right))
        # A Wgrad is handed the bias only to work out its gradient.
        has_bias = product.bias is not None and not given["grad"] and product.bias.numel()
        base = product.bias[right.slab.index].float() if has_bias else 0.0
        if given["accumulate"]:
            if (before := self._before.get(product.group)) is None:
                raise UnseenError("epilogue")
            base = base + before * (1.0 if given.get("beta") is None else given["beta"])
        values = cut(output, left.slab, right.slab)
        figures = compare(left, right, Result(values, output.dtype, base, given.get("alpha", 1.0)))
        if any(has) and not mixed:
            figures["lone_hadamard"] = values.new_ones(())
        if left.scale is not None and not given.get("split"):
            figures["drift"] = drift(left, right)
        if cached is not None and pass_ == "fprop":
            figures["staleness"] = staleness(right, cached.rows.values)
        return figures

    def _find_weight(self, layer: Layer, product: Product) -> Sample | None:
        """Keep the original of a weight that this step has not cast, and give any cached copy."""
        used, owner = product.right, layer.owner()
        weights = matrices(owner) if owner is not None else {}
        sample = functools.partial(sample_of, seed=next(self._originals.seeds), run=run_of(used))
        name = f"{layer.suffix}_weight" if layer.suffix else "weight"
        weight = weights.get(name if product.group is None else f"weight{product.group}")
        if any(storage_of(each) and shares_memory(each, used) for each in weights.values()):
            self._originals.keep(used, sample(_dequantized(used)))
            return None
        if weight is None or storage_of(weight) or weight.shape != read_operand(used)[1:]:
            raise UnseenError("hidden")
        self._originals.keep(used, sample(weight))
        return sample(_dequantized(used))

    def _side(self, quantized: Any, by_column: bool) -> Side:
        scheme, (_, rows, columns) = scheme_of(quantized), read_operand(quantized)
        sample, scale = self._originals.get(quantized), getattr(quantized, "_scale_inv", None)
        if sample is None or sample.shape[1] != columns:
            raise UnseenError("hidden")
        slab = sample.columns if by_column else sample.rows
        if sample.shape[0] != rows:
            if sample.part is None:
                raise UnseenError("hidden")
            if not by_column:
                slab = Slab(slab.index + sample.part * sample.shape[0], slab.values)
            elif scale is None:
                raise UnseenError("gathered")
            else:
                # With one scale a tensor, the peers' rows are exactly those that they have judged.
                sample = sample_of(_dequantized(quantized), seed=0)
                slab = sample.columns
        return Side(slab, sample.amax, scheme, scale)


def _dequantized(quantized: Any) -> Any:
    try:
        return quantized.dequantize()
    except (NotImplementedError, ValueError) as error:  # it has only its column-wise copy
        raise UnseenError("hidden") from error
