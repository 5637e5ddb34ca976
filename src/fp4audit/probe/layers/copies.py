"""Tells a copy of a weight from another matrix of its sizes. This makes the host wait."""

from typing import Any

import torch

from ..boundaries import is_capturing
from ..numerics.samples import is_readable

_CORNER = 32
_ALIKE = 0.9


def may_be_copy(matrix: Any, weight: Any) -> bool:
    """False only if their signs differ, which survive any cast, scale and transposition."""
    if is_capturing() or not all(is_readable(x) and x.dim() == 2 for x in (matrix, weight)):
        return True
    if not all(x.is_floating_point() and "float4" not in str(x.dtype) for x in (matrix, weight)):
        return True
    size = min(_CORNER, *matrix.shape, *weight.shape)
    with torch.no_grad():
        own, other = (x.detach()[:size, :size].float().cpu().sign() for x in (matrix, weight))
        return any(bool((own * x).sum() >= _ALIKE * own.abs().sum()) for x in (other, other.T))
