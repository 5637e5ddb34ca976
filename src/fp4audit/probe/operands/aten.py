"""The operands of a plain PyTorch GEMM."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch

# The matrices of a @ b, for each expert or batch. Beside a gradient b may be None, and a
# weight that has to be dequantized is a function that does so.
Products = list[tuple[Any, Any]]
_HIGH = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _HIGH


def offsets_in(arguments: tuple[Any, ...]) -> Any:
    return next((x for x in arguments if torch.is_tensor(x) and x.dtype == torch.int32), None)


class TorchGemm(NamedTuple):
    a: Any
    b: Any
    rest: tuple[Any, ...]  # the operator's later arguments

    def groups(self) -> list[slice]:
        """Each expert's tokens, if it is grouped by offsets."""
        ends = offsets_in(self.rest)
        return [] if ends is None else [slice(*each) for each in pairwise([0, *ends.tolist()])]

    def products(self) -> Products:
        """Empty if an operand is quantized."""
        a, b, _ = self
        if not (is_plain(a) and is_plain(b)):
            return []
        if b.dim() > 2 and not b.stride(0):  # one weight for all batches
            return [(a.flatten(0, -2), b[0])]
        if not (parts := self.groups()):
            return list(zip(a, b, strict=True)) if a.dim() > 2 else [(a, b)]
        if a.dim() == b.dim():
            return [(a[:, part], b[part]) for part in parts]
        if a.dim() == 2:
            return [(a[part], matrix) for part, matrix in zip(parts, b, strict=True)]
        return [(matrix, b[:, part]) for part, matrix in zip(parts, a, strict=True)]
