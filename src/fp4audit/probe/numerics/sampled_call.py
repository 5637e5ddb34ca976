"""All that it takes to judge one call of a GEMM later."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .comparison import Figures, Result, Side, compare, drift, exact_product, norm
from .samples import Slab


class SampledCall(NamedTuple):
    left: Side
    right: Side
    result: Result
    has_lone_hadamard: bool = False
    may_drift: bool = False
    upstream: float = 0.0  # the error that earlier casts may add, where the operands leave them out

    def error(self) -> Any:
        """-1 if the exact product is zero or not finite."""
        size = norm(exact := exact_product(self.left, self.right))
        error = (norm(self.result.product() - exact) / size).nan_to_num(torch.inf, torch.inf)
        return error.masked_fill((size / size).isnan(), -1)

    def figures(self) -> Figures:
        figures = compare(self.left, self.right, self.result)
        if self.has_lone_hadamard:
            figures["lone_hadamard"] = torch.ones_like(figures["error"])
        if self.may_drift:
            figures["drift"] = drift(self.left, self.right)
        elif self.upstream:
            figures["drift"] = torch.full_like(figures["error"], self.upstream)
        return figures

    @property
    def tensors(self) -> list[Any]:
        return list(filter(torch.is_tensor, self._parts()))

    @property
    def kind(self) -> "SampledCall":
        """All but its tensors' values. Calls of one kind can be stacked."""
        return self.with_tensors((x.shape, x.dtype, x.device) for x in self.tensors)

    def with_tensors(self, tensors: Iterable[Any]) -> "SampledCall":
        """Where its rows were sampled is left out, as no figure needs that."""
        remaining = iter(tensors)
        parts = [next(remaining) if torch.is_tensor(x) else x for x in self._parts()]
        a, amax_a, scale_a, b, amax_b, scale_b, values, base = parts
        return SampledCall(
            Side(Slab(None, a), amax_a, self.left.scheme, scale_a),
            Side(Slab(None, b), amax_b, self.right.scheme, scale_b),
            self.result._replace(values=values, base=base),
            *self[3:],
        )

    def _parts(self) -> list[Any]:
        sides = (x for side in self[:2] for x in (side.slab.values, side.amax, side.scale))
        return [*sides, self.result.values, self.result.base]


def stacked(calls: Sequence[SampledCall]) -> SampledCall:
    """A scale or a bias becomes a matrix, so that it meets only its own call's."""
    columns = zip(*(call.tensors for call in calls), strict=True)
    return calls[0].with_tensors(
        torch.stack(each).reshape(len(calls), *(1, 1, *each[0].shape)[-2:]) for each in columns
    )
