"""What the ranges around a kernel's launch say of it, in a trace made without the probe."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp4audit.attribution.range_names import Meaning, join_layers, meanings
from fp4audit.attribution.ranges import innermost, parents
from fp4audit.audit.model import PASSES
from fp4audit.readers.trace import ABSENT, Column, Trace

Mask = NDArray[np.bool_]
_DEEPEST_LAYER = 12
# More distinct names than this number the calls or requests of a job, not its layers.
_MOST_LAYERS = 10_000
_FPROP, _RECOMPUTE, _UNKNOWN = map(PASSES.index, ("fprop", "recompute", "unknown"))


class Owner(NamedTuple):
    """The layer of a GEMM, as far as the ranges name it."""

    name: str | None = None
    kind: str | None = None  # only if it is no linear layer
    type: str | None = None


class EnclosingRanges:
    """Reads passes and layers off the ranges around kernels, given as indices into the trace."""

    def __init__(self, trace: Trace) -> None:
        self._kernels, self._ranges = trace.kernels, trace.ranges
        self.meanings, of_name = meanings(trace.range_names)
        # The last entry serves ABSENT, and means nothing.
        self.meaning_of_range: Column = np.append(
            np.array(of_name, dtype=np.int64)[trace.ranges.name], 0
        )

    def enclosing(self, kernels: Column | slice, wanted: Callable[[Meaning], object]) -> Column:
        """For each kernel, the innermost wanted range around its launch, or ABSENT."""
        thread, time = self._kernels.origin_thread[kernels], self._kernels.origin_time[kernels]
        return innermost(self._ranges, self._having(wanted), thread, time)

    def passes(self, gemms: Column) -> Column:
        """Each GEMM's index into PASSES. Backward alone does not tell Dgrad from Wgrad."""
        names = ["fprop" if each.pass_ == "forward" else each.pass_ for each in self.meanings]
        of_meaning = np.array([PASSES.index(n) if n in PASSES else _UNKNOWN for n in names])
        enclosing = self.enclosing(gemms, lambda meaning: meaning.pass_)
        passes: Column = of_meaning[self.meaning_of_range[enclosing]]
        forward = np.flatnonzero(passes == _FPROP)
        passes[forward[self._are_recomputed(gemms[forward])]] = _RECOMPUTE
        return passes

    def owners(self, gemms: Column) -> tuple[list[Owner], Column]:
        """The owners that occur, and for each GEMM its index among them."""
        library = self.enclosing(gemms, lambda m: m.library_layer and m.kind != "optimizer")
        optimizer = self._optimizer_steps(gemms)
        library = np.where(optimizer == ABSENT, library, optimizer)
        levels = [self.meaning_of_range[level] for level in (library, *self._user_levels(gemms))]
        examples, index = distinct_rows(*levels)
        numbers: dict[Owner, int] = {}
        renumbered = [
            numbers.setdefault(self._owner([level[row] for level in levels]), len(numbers))
            for row in examples.tolist()
        ]
        return list(numbers), np.array(renumbered, dtype=np.int64)[index]

    def _owner(self, innermost_first: list[int]) -> Owner:
        library, *users = (self.meanings[number] for number in innermost_first)
        names = [user.user_layer for user in reversed(users) if library.kind != "optimizer"]
        name = join_layers(filter(None, [*names, library.library_layer]))
        return Owner(name or None, library.kind, library.type)

    def _user_levels(self, gemms: Column) -> list[Column]:
        """The user's ranges around each GEMM, from the innermost outwards."""
        if not 0 < len({each.user_layer for each in self.meanings} - {None}) <= _MOST_LAYERS:
            return []
        parent = np.append(parents(self._ranges, self._having(lambda m: m.user_layer)), ABSENT)
        levels = [self.enclosing(gemms, lambda meaning: meaning.user_layer)]
        while len(levels) < _DEEPEST_LAYER and np.any((outer := parent[levels[-1]]) != ABSENT):
            levels.append(outer)
        return levels

    def _are_recomputed(self, forward: Column) -> Mask:
        """Which forward GEMMs ran during backward, or on the autograd engine's thread."""
        process, thread = self._kernels.process[forward], self._kernels.origin_thread[forward]
        in_backward = innermost(
            replace(self._ranges, thread=self._ranges.process),
            self._having(lambda meaning: meaning.pass_ == "backward"),
            process,
            self._kernels.origin_time[forward],
        )
        on_engine = np.isin(thread, self._ranges.thread[self._having(lambda m: m.on_engine)])
        # The engine can be told to use the caller's thread; then its thread tells nothing.
        on_engine &= np.isin(process, process[~on_engine])
        recomputed: Mask = (in_backward != ABSENT) | on_engine
        return recomputed

    def _optimizer_steps(self, gemms: Column) -> Column:
        """The optimizer's range around each GEMM. A step that runs the model is none."""
        steps = self.enclosing(gemms, lambda meaning: meaning.kind == "optimizer")
        ranges = self._ranges
        if np.any(steps != ABSENT):
            engine = self._having(lambda meaning: meaning.on_engine)
            with_backward = innermost(
                replace(ranges, thread=ranges.process),
                self._having(lambda meaning: meaning.kind == "optimizer"),
                ranges.process[engine],
                ranges.start[engine],
            )
            steps[np.isin(steps, with_backward)] = ABSENT
        return steps

    def _having(self, wanted: Callable[[Meaning], object]) -> Mask:
        is_wanted = np.array([bool(wanted(meaning)) for meaning in self.meanings])
        return is_wanted[self.meaning_of_range[:-1]]


def distinct_rows(*columns: Column) -> tuple[Column, Column]:
    """The first row of each distinct combination, in order, and each row's index among them.

    The columns hold small numbers from 0 up.
    """
    key = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if int(key.max(initial=0)) * size >= 2**62:
            key = np.unique(key, return_inverse=True)[1]
        key = key * size + column
    _, first, index = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[index]
