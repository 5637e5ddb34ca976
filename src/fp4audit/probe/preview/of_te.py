"""The high-precision operands of a Transformer Engine GEMM, as far as they can be had."""

from typing import Any

import torch

from ..backends.te_storage import read_operand, storage_of
from ..operands.aten import Products, is_plain
from ..operands.te import Originals, TeGemm


class TeOperands:
    """With `accepts_fp8`, an operand that exists only in FP8 stands in for its original."""

    def __init__(self, originals: Originals, accepts_fp8: bool) -> None:
        self._originals, self._accepts_fp8 = originals, accepts_fp8

    def products(self, gemm: TeGemm) -> Products:
        """The input and weight of an Fprop, or else the output's gradient alone."""
        is_fprop = gemm.given["transpose_a"]
        found = [
            (self._rows(each.left), self._weight(each.right) if is_fprop else None)
            for each in gemm.products
        ]
        is_whole = all(x is not None and (w is not None or not is_fprop) for x, w in found)
        return found if is_whole else []

    def _rows(self, operand: Any) -> Any:
        _, rows, columns = read_operand(operand)
        if not rows:
            return torch.empty(0, columns)
        original = self._original(operand)
        self._originals.keep(operand, None)  # it is large, and needed no more
        if original is None and self._may_dequantize(operand):
            original = operand.dequantize()
        return None if original is None else original.reshape(rows, columns)

    def _weight(self, operand: Any) -> Any:
        if (original := self._original(operand)) is not None:
            return original.T
        return (lambda: operand.dequantize().T) if self._may_dequantize(operand) else None

    def _original(self, operand: Any) -> Any:
        original = self._originals.get(operand) if storage_of(operand) else operand
        _, rows, columns = read_operand(operand)
        return original if is_plain(original) and original.numel() == rows * columns else None

    def _may_dequantize(self, operand: Any) -> bool:
        storage = storage_of(operand)
        if not (storage and self._accepts_fp8 and storage.format.values_per_element == 1):
            return False
        return getattr(operand, storage.row_buffer) is not None
