"""Follows a sample of one weight's gradient from each Wgrad to the optimizer."""

from typing import Any

import torch

from ..graphs import scratch
from .comparison import Figures, distance
from .samples import GRADIENT, INPUT, spread

_EVERY = 2  # of the rows and columns that a Wgrad is sampled at


class Account:
    """All of its state is on the device, and changed in place, so that a graph can keep it."""

    def __init__(self, shape: tuple[int, int], device: Any) -> None:
        self.shape = shape
        self.rows = spread(shape[0], GRADIENT, 1, device)
        self.columns = spread(shape[1], INPUT, 1, device)
        self.dtype: Any = None  # of the sum that the job keeps
        self._overwrites = False
        size = len(self.rows[::_EVERY]), len(self.columns[::_EVERY])
        state = scratch.lasting(lambda: torch.zeros(8, *size, device=device, dtype=torch.float32))
        self._calls = scratch.lasting(lambda: torch.zeros((), device=device, dtype=torch.int32))
        # What has been added to the job's sum, the last of that, and what is on its way there.
        self._total, self._last, self._pending = state[:3]
        # That sum as it was last seen, what it began with, and how it has strayed in its additions.
        self._seen, self._carried, self._strayed = state[3:6]
        # The same terms, added up exactly and in the job's type.
        self._exact, self._rounded = state[6:]

    def read(self, gradient: Any) -> Any:
        if gradient is None:
            return torch.zeros_like(self._total)
        # A job may offload its gradients to the host.
        rows, columns = (each[::_EVERY].to(gradient.device) for each in (self.rows, self.columns))
        return gradient.view(self.shape)[rows[:, None], columns].to(self._total)

    def add(self, term: Any, exact: Any = None) -> None:
        """Count a term whose addition is not watched."""
        self._total += term
        self._last.copy_(term)
        self._calls += 1
        term = term if exact is None else exact[::_EVERY, ::_EVERY]
        self._exact += term
        self._rounded.copy_((self._rounded + term).to(self.dtype or torch.float32))

    def write(self, before: Any, after: Any, adds: bool, exact: Any) -> None:
        """A GEMM has written straight into the job's sum."""
        if adds:
            self._carried += before * (self._calls == 0)
        else:
            self._overwrites = True
            # A sum that has changed since was reduced or moved, and so is not lost.
            self._strayed -= before * ((self._calls > 0) & (before == self._seen).all())
        self._seen.copy_(after)
        self.add(after - before if adds else after, exact)

    def send(self, term: Any) -> None:
        """A term is handed to autograd."""
        self._pending += term

    def begin_pass(self, gradient: Any) -> None:
        """What is still on its way was worked out for another use, as by autograd.grad."""
        self._seen.copy_(self.read(gradient))
        self._pending.zero_()

    def arrive(self, gradient: Any) -> None:
        """Autograd has added the terms to the job's sum, or begun a new one with them."""
        now, term = self.read(gradient), self._pending
        strayed = now - (self._seen + term).to(gradient.dtype)
        is_new = (now - term).norm() < strayed.norm()
        self._strayed += torch.where(is_new, now - term, strayed)
        self._carried += self._seen * ((self._calls == 0) & ~is_new)
        self._seen.copy_(now)
        self.add(term)
        self._pending.zero_()

    def figures(self, final: Any) -> Figures:
        """`final` is the gradient that the optimizer gets, if that can be told."""
        size = self._total.norm()
        figures = {
            "calls": self._calls,
            "size": size,
            "strayed": self._strayed.norm() / size,
            "carried": self._carried.norm() / size,
            "rounding": distance(self._rounded, self._exact),
        }
        if self._overwrites:
            figures["overwrites"] = size.new_ones(())
        if final is not None:
            expected = torch.stack([self._total, self._last]).flatten(1)
            errors, gains = fit(self.read(final).flatten(), expected)
            figures |= {"error": errors[0], "gain": gains[0], "last_error": errors[1]}
        return figures


def fit(values: Any, expected: Any) -> tuple[Any, Any]:
    """The error that no factor explains, and that factor, for each row of `expected`.

    It skips masked and clipped values.
    """
    sizes = values.abs()
    counts = (sizes > 0) & (sizes < sizes.max())
    values, expected = values.double() * counts, expected.double() * counts
    gain = (values * expected).sum(-1) / expected.square().sum(-1)
    return (gain.clamp(min=0)[..., None] * expected - values).norm(dim=-1) / values.norm(), gain
