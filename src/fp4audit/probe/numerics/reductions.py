"""Finds a rank's own gradient in what it hands to a reduction, however that is packed.

A gradient may have been cast, scaled and copied to any place in a flat buffer. So a short block is
kept of every stretch of that buffer, and a run of the gradient that is longer than a stretch. If
the gradient is in there, one of the blocks is a multiple of a part of the run.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..boundaries import is_capturing
from .samples import is_readable

_BLOCK = 32
_LONGEST_STRETCH = 1 << 14
_MOST_BLOCKS = 1 << 19  # 32 MiB, which cover 8 billion values
_MOST_CANDIDATES = 8
# Rounding leaves less than the first between two copies. Above the second, they surely differ.
_SAME, _DIFFERENT = 0.02, 0.05


class Terms:
    """The first values of a weight's gradient, as autograd adds them up on this rank."""

    def __init__(self, weight: Any) -> None:
        self.size = weight.numel()
        # Until the job last emptied its sum, and since then.
        self.earlier, self.later = torch.zeros(
            2, min(self.size, _LONGEST_STRETCH + _BLOCK), device=weight.device, dtype=torch.float32
        )
        self._pending: Any = None

    def run_of(self, gradient: Any) -> Any:
        """None unless it is a whole gradient."""
        if not is_readable(gradient) or gradient.numel() != self.size:
            return None
        count = len(self.later)
        rows = gradient.detach()[: -(-count * len(gradient) // self.size)]
        return rows.reshape(-1)[:count].to(self.later, copy=True)

    def send(self, term: Any) -> None:
        self._pending = None if is_capturing() else self.run_of(term)

    def arrive(self) -> None:
        """It has been added to `.grad`, which a term of autograd.grad never is."""
        if self._pending is not None:
            self.later += self._pending
        self._pending = None

    def begin_pass(self, is_empty: Any) -> None:
        self._pending = None
        # A graph would go on writing to these after they are freed.
        if not is_capturing():
            self.earlier += self.later * is_empty
            self.later -= self.later * is_empty


class _Found(NamedTuple):
    blocks: Any
    starts: Any  # in the run


class Reductions:
    """What has been reduced since the latest backward pass began. Only `are_lost` synchronizes."""

    def __init__(self, terms: Iterable[Terms]) -> None:
        self._stretch = max(_BLOCK, min(_LONGEST_STRETCH, max(each.size for each in terms) // 4))
        self._given: list[Any] = []
        self._results: dict[int, Any] = {}  # of those that the job waited for at once
        self._blocks = self._values = self._earlier_values = 0
        self._index: tuple[Any, ...] = ()

    def begin_pass(self) -> None:
        self._given, self._results, self._blocks = [], {}, 0
        self._earlier_values = self._values

    def reduce(self, tensors: list[Any]) -> Callable[[], None] | None:
        """The job is about to reduce these. Call the result if they then hold the sums."""
        sampled = {}
        for tensor in filter(is_readable, tensors):
            self._values += tensor.numel()
            is_flat = tensor.is_floating_point() and tensor.is_contiguous()
            if is_flat and tensor.numel() >= _BLOCK and self._blocks < _MOST_BLOCKS:
                sampled[len(self._given)] = tensor, _MOST_BLOCKS - self._blocks
                self._given.append(self._blocks_of(*sampled[len(self._given)]))
                self._blocks += len(self._given[-1])

        def after() -> None:
            self._results |= {place: self._blocks_of(*each) for place, each in sampled.items()}

        return after if sampled else None

    def are_lost(self, terms: Terms, final: Any) -> bool | None:
        """Whether the optimizer goes without the earlier terms. None if nothing shows that."""
        earlier, later = terms.earlier.cpu(), terms.later.cpu()
        if not self._given:
            return None
        total = earlier + later
        has_earlier = any(len(self._find(run).blocks) for run in (total, earlier))
        if not len((found := self._find(later)).blocks):
            return False if has_earlier else None
        given, results = (each[found.blocks] for each in self._index[2:])
        # Rounding may have changed a sign, or the last pass may outweigh the others.
        if (_misfit(given, _parts(total, found.starts)) < _DIFFERENT).any():
            return False
        if terms.size > self._earlier_values and not has_earlier:
            return True
        # The earlier terms may have been reduced by themselves, and the results added up.
        if (run := terms.run_of(final)) is None:
            return None
        misfit = _misfit(results, _parts(run.cpu(), found.starts))
        return True if (misfit < _SAME).any() else False if (misfit > _DIFFERENT).all() else None

    def _blocks_of(self, tensor: Any, most: int) -> Any:
        blocks = tensor.detach().view(-1).unfold(0, _BLOCK, self._stretch)[:most]
        return blocks.to(torch.bfloat16, copy=True)

    def _find(self, run: Any) -> _Found:
        """Signs survive a cast and a factor, so they choose the blocks that are compared."""
        if not self._index:
            given = [each.cpu() for each in self._given]
            results = [self._results.get(n, x * torch.nan).cpu() for n, x in enumerate(given)]
            blocks = torch.cat(given)
            self._index = (*_signs(blocks).sort(stable=True), blocks, torch.cat(results))
        keys, order, blocks, _ = self._index
        wanted = _signs(run.unfold(0, _BLOCK, 1))[:, None]
        places = torch.searchsorted(keys, wanted) + torch.arange(_MOST_CANDIDATES, device="cpu")
        places = places.clamp(max=len(keys) - 1)
        starts, turns = (keys[places] == wanted).nonzero().T
        candidates = order[places[starts, turns]]
        is_same = _misfit(blocks[candidates], _parts(run, starts)) < _SAME
        return _Found(candidates[is_same], starts[is_same])


def _parts(run: Any, starts: Any) -> Any:
    return run.unfold(0, _BLOCK, 1)[starts]


def _signs(blocks: Any) -> Any:
    return sum((column > 0).long() << bit for bit, column in enumerate(blocks.T))


def _misfit(blocks: Any, others: Any) -> Any:
    """For each pair, the share that no factor explains. NaN where most values are zero."""
    first, second = blocks.double(), others.double()
    cosine = (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1))
    is_telling = (second != 0).sum(1) > _BLOCK // 4
    return torch.where(is_telling, (1 - cosine.square()).clamp(min=0).sqrt(), torch.nan)
