"""Keeps the samples of each pass's worst call, so that only that one has to be emulated.

The choice is made on the device, so that the host need not wait and a graph can make it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..graphs import scratch
from .comparison import Figures, fetched
from .results import Pass
from .sampled_call import SampledCall, stacked

# Of one pass, where its calls cannot be kept: they differ in shape, or memory is short. Of
# further ones, only those that are worse than all before them are emulated.
_MOST_AT_ONCE = 8
# Of the room for kept calls. Emulating a stack takes about eight times its bytes.
_STACK_SHARE = 1 / 4
_NEVER_RAN = -2  # the error of a call in a graph that was not replayed


class _Kept:
    def __init__(self, first: SampledCall) -> None:
        if not scratch.is_in_use():
            self.call = first.with_tensors(each.clone() for each in first.tensors)
            self.error = first.error()
            return
        # A graph's first call has yet to run.
        values = first.result.values
        self.call = scratch.lasting(lambda: first.with_tensors(map(_blank, first.tensors)))
        self.error = scratch.lasting(lambda: values.new_full((), _NEVER_RAN, dtype=torch.float32))
        self.offer(first)

    def offer(self, call: SampledCall) -> None:
        is_worse = (error := call.error()) > self.error
        pairs = zip([*self.call.tensors, self.error], [*call.tensors, error], strict=True)
        for kept, new in pairs:
            torch.where(is_worse, new, kept, out=kept)


class WorstCalls:
    def __init__(self, room_bytes: float) -> None:
        self._room, self._stack_bytes = room_bytes, _STACK_SHARE * room_bytes
        self._kept: dict[Pass, dict[SampledCall, _Kept]] = {}
        self._at_once: Counter[Pass] = Counter()
        self._errors: dict[Pass, Any] = {}  # the largest of those calls'
        self._peaks: dict[Pass, Figures] = {}

    def offer(self, key: Pass, call: SampledCall) -> list[Figures]:
        """Gives the figures of a call that is not kept."""
        kinds = self._kept.setdefault(key, {})
        if kept := kinds.get(kind := call.kind):
            kept.offer(call)
        # An emulation draws random numbers, which a graph cannot.
        elif scratch.is_in_use() or (len(kinds) <= 1 and _bytes(call) <= self._room):
            self._room -= _bytes(call)
            kinds[kind] = _Kept(call)
        elif self._is_due(key, call.error()):
            return [call.figures()]
        return []

    def note_peaks(self, key: Pass, figures: Figures) -> None:
        """Keep the largest of each of these, whichever call it is of."""
        peaks = self._peaks.setdefault(key, {})
        for name, value in figures.items():
            if name not in peaks:
                peaks[name] = scratch.lasting(lambda: torch.zeros_like(value))  # noqa: B023
            torch.fmax(peaks[name], value, out=peaks[name])

    def figures(self) -> Iterator[tuple[Pass, Figures]]:
        """Of the kept calls. Launching the kernels takes the time, so like calls go together."""
        alike: dict[SampledCall, list[tuple[Pass, _Kept]]] = defaultdict(list)
        for key, kinds in self._kept.items():
            for kind, kept in kinds.items():
                alike[kind].append((key, kept))
        for members in alike.values():
            count = int(min(len(members), max(self._stack_bytes / _bytes(members[0][1].call), 1)))
            for start in range(0, len(members), count):
                keys, kept_ones = zip(*members[start : start + count], strict=True)
                found = fetched(stacked([each.call for each in kept_ones]).figures())
                errors = torch.stack([each.error for each in kept_ones]).tolist()
                for key, figures, error in zip(keys, found, errors, strict=True):
                    if error != _NEVER_RAN:
                        yield key, figures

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


def _blank(tensor: Any) -> Any:
    return tensor.new_zeros(tensor.shape)


def _bytes(call: SampledCall) -> int:
    return sum(each.nbytes for each in call.tensors)
