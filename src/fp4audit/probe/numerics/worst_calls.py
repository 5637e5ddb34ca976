"""Keeps the samples of each pass's worst call, so that only that one has to be emulated.

The choice is made on the device, so that the host need not wait and a graph can make it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..graphs import scratch
from .comparison import Figures
from .of_te import SampledCall
from .results import Pass

# Of one pass, where its calls cannot be kept: they differ in shape, or memory is short. Of
# further ones, only those that are worse than all before them are emulated.
_MOST_AT_ONCE = 8


class _Kept:
    def __init__(self, leaves: list[Any], structure: Any) -> None:
        tensors = filter(torch.is_tensor, leaves)
        self.error = scratch.lasting(lambda: next(tensors).new_full((), -2, dtype=torch.float32))
        self.leaves = scratch.lasting(lambda: [_blank(each) for each in leaves])
        self.structure = structure

    def offer(self, leaves: list[Any], error: Any) -> None:
        is_worse = error > self.error
        for kept, new in zip([*self.leaves, self.error], [*leaves, error], strict=True):
            if torch.is_tensor(new):
                torch.where(is_worse, new, kept, out=kept)


class WorstCalls:
    def __init__(self, room_bytes: float) -> None:
        self._room = room_bytes
        self._kept: dict[Pass, dict[tuple[Any, ...], _Kept]] = {}
        self._at_once: Counter[Pass] = Counter()
        self._errors: dict[Pass, Any] = {}  # the largest of those calls'
        self._peaks: dict[Pass, Figures] = {}

    def offer(self, key: Pass, call: SampledCall) -> list[Figures]:
        """Gives the figures of a call that is not kept."""
        leaves, structure = tree_flatten(call)
        kind = tuple((x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves)
        kinds = self._kept.setdefault(key, {})
        if kind not in kinds:
            size = sum(each.nbytes for each in leaves if torch.is_tensor(each))
            # An emulation draws random numbers, which a graph cannot.
            if not scratch.is_in_use() and (len(kinds) > 1 or size > self._room):
                return [call.figures()] if self._is_due(key, call.error()) else []
            self._room -= size
            kinds[kind] = _Kept(leaves, structure)
        kinds[kind].offer(leaves, call.error())
        return []

    def note_peaks(self, key: Pass, figures: Figures) -> None:
        """Keep the largest of each of these, whichever call it is of."""
        peaks = self._peaks.setdefault(key, {})
        for name, value in figures.items():
            if name not in peaks:
                peaks[name] = scratch.lasting(lambda: torch.zeros_like(value))  # noqa: B023
            torch.fmax(peaks[name], value, out=peaks[name])

    def calls(self) -> Iterator[tuple[Pass, SampledCall]]:
        """Leaves out those of a graph that was never replayed."""
        for key, kinds in self._kept.items():
            for kept in kinds.values():
                if kept.error > -2:
                    yield key, tree_unflatten(kept.leaves, kept.structure)

    def passes(self) -> list[Pass]:
        """Those of which a call is kept."""
        return [key for key, kinds in self._kept.items() if kinds]

    def peaks(self) -> dict[Pass, Figures]:
        return {key: figures for key, figures in self._peaks.items() if figures}

    def _is_due(self, key: Pass, error: Any) -> bool:
        worst = self._errors.get(key, error)
        self._errors[key] = torch.maximum(worst, error)
        self._at_once[key] += 1
        return self._at_once[key] <= _MOST_AT_ONCE or bool(error > worst)


def lasting_copy(figures: Figures) -> Figures:
    """Of figures that a graph works out anew in each replay."""
    copies = scratch.lasting(lambda: {name: _blank(value) for name, value in figures.items()})
    return {name: copies[name].copy_(value) for name, value in figures.items()}


def _blank(leaf: Any) -> Any:
    return leaf.new_zeros(leaf.shape) if torch.is_tensor(leaf) else leaf
