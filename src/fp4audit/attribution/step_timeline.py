"""Reduces one step's kernels to a timeline of a fixed size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fp4audit.attribution.purposes import transport_of
from fp4audit.attribution.timeline import NS_PER_US, covered
from fp4audit.audit.lanes import COMMUNICATION, COMPUTE, IDLE
from fp4audit.audit.model import ROLES, Gemm, Timeline
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import UNKNOWN
from fp4audit.readers.trace import ABSENT, Column, Trace

SLOTS = 800


@dataclass
class TimelineBuilder:
    trace: Trace
    kernels: Column  # of one process
    roles: NDArray[np.integer]
    gemms: Iterable[Gemm]
    purposes: Mapping[int, str]  # of its communication kernels

    def of_middle_step(self, rank: int, steps: Mapping[int, tuple[int, int]]) -> list[Timeline]:
        """The timeline of the middle one of `steps`, which holds their spans on the host."""
        if not steps:
            return []
        number, kernels = sorted(steps)[len(steps) // 2], self.trace.kernels
        start, end, launched = (
            c[self.kernels] for c in (kernels.start, kernels.end, kernels.launched)
        )
        launched = np.where(launched == ABSENT, start, launched)
        is_earlier = launched < steps[number][0]
        own = np.flatnonzero(~is_earlier & (launched < steps[number][1]))
        if not len(own):
            return []
        # A step begins as the one before it ends, so that a wait for the host is a part of it.
        first = min(start[own].min(), end[is_earlier].max(initial=0) or start[own].min())
        edges = first + np.linspace(0, end[own].max() - first, SLOTS + 1).astype(np.int64)
        talks = self.roles[own] == ROLES.index("communication")
        compute, communication = (
            _lane(self._letters(lane), start[lane], end[lane], edges)
            for lane in (own[~talks], own[talks])
        )
        return [
            Timeline(rank, number, float(edges[-1] - first) / NS_PER_US, compute, communication)
        ]

    def _letters(self, chosen: Column) -> list[str]:
        precisions: dict[str | None, str] = {}
        for gemm in self.gemms:
            if precisions.setdefault(gemm.kernel, gemm.executed) != gemm.executed:
                precisions[gemm.kernel] = "mixed"
        letters, latest = [], UNKNOWN
        for kernel, role in zip(self.kernels[chosen].tolist(), self.roles[chosen], strict=True):
            name = self.trace.kernel_names[self.trace.kernels.name[kernel]]
            if ROLES[role] == "communication":
                letters.append(COMMUNICATION[self.purposes.get(kernel) or transport_of(name)[1]])
            elif ROLES[role] == "gemm":
                # A row names one kernel, but ragged shapes take several. A split-K reduction
                # has no precision in its name, and belongs to the GEMM before it.
                latest = precisions.get(name) or _precision_in(name) or latest
                letters.append(COMPUTE[latest])
            else:
                letters.append(COMPUTE[ROLES[role]])
        return letters


@cache
def _precision_in(name: str) -> str | None:
    precision = Classifier.built_in(name).precision
    return None if precision == UNKNOWN else precision


def _lane(letters: list[str], start: Column, end: Column, edges: Column) -> str:
    """Gives each slot to whatever is owed most, of all that ran in it.

    So kernels far shorter than a slot keep their share of the step, which is how casts add up.
    """
    if not letters:
        return ""
    kinds, of_kernel = np.unique(letters, return_inverse=True)
    masks = (of_kernel == kind for kind in range(len(kinds)))
    times = np.array([np.diff(covered(start[mask], end[mask], edges)) for mask in masks], float)
    busy = np.diff(covered(start, end, edges))
    times *= busy / np.maximum(times.sum(axis=0), 1)
    names, owed, lane = [IDLE, *kinds], np.zeros(len(kinds) + 1), []
    for slot in np.vstack([np.diff(edges) - busy, times]).T:
        owed += slot
        chosen = np.argmax(np.where(slot > 0, owed, -np.inf))
        owed[chosen] -= slot.sum()
        lane.append(names[chosen])
    return "".join(lane)
