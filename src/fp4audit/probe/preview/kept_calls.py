"""Keeps what a forward GEMM was given, and finds its output's gradient in a backward one."""

from collections.abc import Iterator
from typing import Any

import torch

from ..numerics.samples import is_readable
from ..operands.aten import Products
from .damage import sample


class KeptCall:
    """A forward call. Its input waits in the host's memory: the GPU may have no room for it."""

    def __init__(self, products: Products, is_at_edges: bool) -> None:
        self.is_at_edges = is_at_edges
        self._kept: Products = []
        self._most_rows = 0
        self._rows = [len(x) for x, _ in products]
        self._largest = self._rows.index(max(self._rows))
        self._input, self._weight = (_Likeness(_ready(x)) for x in products[self._largest])

    @property
    def kept_tokens(self) -> int:
        return sum(len(x) for x, _ in self._kept)

    def keep(self, products: Products, tokens: int) -> None:
        self._most_rows = tokens // len(products)
        self._kept = [
            (
                sample(x.detach(), self._most_rows).to("cpu", copy=True),
                w if callable(w) else w.detach(),
            )
            for x, w in products
        ]

    def release(self) -> None:
        self._kept = []

    def calls(self, gradients: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """The input, weight and output gradient of each group that was kept."""
        for (x, w), g in zip(self._kept, gradients, strict=False):
            # FSDP empties a weight's storage, and fills it again for the backward pass.
            if len(x) and is_readable(weight := _ready(w)):
                yield x.to(g.device), weight.T, sample(g, self._most_rows)

    def gradients(self, products: Products) -> list[Any] | None:
        """Told by the other operand's values: square layers leave shapes and layouts in doubt."""
        if len(products) != len(self._rows):
            return None
        a, b = products[self._largest]
        if b is None or self._weight.fits(b.T):
            found = [a for a, _ in products]
        elif self._weight.fits(a):
            found = [b.T for _, b in products]
        elif self._input.fits(b):
            found = [a.T for a, _ in products]
        elif self._input.fits(a.T):
            found = [b for _, b in products]
        else:
            return None
        shapes = [(rows, self._weight.shape[1]) for rows in self._rows]
        return found if [gradient.shape for gradient in found] == shapes else None


class _Likeness:
    """Knows a matrix again, though it was recomputed or gathered anew."""

    def __init__(self, matrix: Any) -> None:
        self.shape, self._edges = matrix.shape, _edges(matrix)

    def fits(self, matrix: Any) -> bool:
        return bool(matrix.shape == self.shape and torch.equal(_edges(matrix), self._edges))


def _edges(matrix: Any) -> Any:
    return torch.cat([matrix[:1].flatten(), matrix[:, :1].flatten()]).float().cpu()


def _ready(matrix: Any) -> Any:
    return matrix() if callable(matrix) else matrix
