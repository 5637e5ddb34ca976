"""Gives a rank's collectives the time of their kernels, and makes rows of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fp4audit.attribution.purposes import operation_in, purpose_of, transport_of
from fp4audit.attribution.ranges import innermost
from fp4audit.attribution.timeline import NS_PER_US, busy_us, time_outside
from fp4audit.audit.model import ON_HOST, ROLES, Collective
from fp4audit.probe import events
from fp4audit.readers.trace import ABSENT, Column, Trace
from fp4audit.wording import split_index

_COMMUNICATION = ROLES.index("communication")
# A framework sends these for whichever layers it likes, whatever module is running.
_OF_NO_RUNNING_LAYER = ("weights", "gradients", "pipeline")


@dataclass(eq=False)
class Flow:
    """All calls of one collective in the window."""

    call: events.Collective
    module: str | None
    calls: int = 0
    bytes: int = 0
    total_us: float = 0.0
    exposed_us: float = 0.0

    @cached_property
    def purpose(self) -> tuple[str, str | None]:
        return purpose_of(self.call)


class Traffic:
    """Times the collectives of one process, given its `kernels` in the window and their `roles`."""

    def __init__(self, trace: Trace, kernels: Column, roles: NDArray[np.integer]) -> None:
        self.purposes: dict[int, str] = {}  # of each communication kernel, once `rows` has run
        self._trace = trace
        self._all, self._own = kernels, kernels[roles == _COMMUNICATION]
        self._computing = kernels[roles != _COMMUNICATION] if len(self._own) else self._own

    def rows(
        self, rank: int, steps: int, flows: Iterable[Flow], carried: Mapping[int, Sequence[Flow]]
    ) -> list[Collective]:
        """Makes a rank's rows. `carried` holds the flows of each range that launches kernels."""
        total, exposed = self._times()
        is_counted = np.zeros(len(self._own), dtype=bool)
        for position, served in self._served(carried):
            sizes = [flow.bytes / flow.calls + 1 for flow in served]
            is_counted[position] = True
            self.purposes[int(self._own[position])] = served[np.argmax(sizes)].purpose[0]
            for flow, share in zip(served, np.divide(sizes, sum(sizes)).tolist(), strict=True):
                flow.total_us += share * total[position]
                flow.exposed_us += share * exposed[position]
        rows = [_row(rank, steps, flow) for flow in flows if flow.calls]
        names = self._trace.kernels.name[self._own[~is_counted]]
        times = [np.bincount(names, time[~is_counted]) for time in (total, exposed)]
        for name, calls in zip(*np.unique(names, return_counts=True), strict=True):
            kernel = self._trace.kernel_names[name]
            transport, purpose = transport_of(kernel)
            row = Collective(rank, operation_in(kernel), purpose, int(calls), steps)
            row.transport, row.total_us, row.exposed_us = transport, times[0][name], times[1][name]
            rows.append(row)
        return _folded(rows)

    def add_host_time(self, flows: Sequence[Sequence[Flow]], ranges: Column) -> None:
        """Times collectives of the CPU by the ranges during which the host waits for them."""
        kernels, start, end = self._trace.kernels, self._trace.ranges.start, self._trace.ranges.end
        start, end = start[ranges], end[ranges]
        exposed = time_outside(start, end, kernels.start[self._all], kernels.end[self._all])
        for served, whole, alone in zip(flows, end - start, exposed, strict=True):
            for flow in served:
                flow.total_us += whole / NS_PER_US / len(served)
                flow.exposed_us += alone / NS_PER_US / len(served)

    def _times(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each communication kernel's time, and its share of the time when only such ones ran."""
        start, end = self._trace.kernels.start, self._trace.kernels.end
        own, computing = self._own, self._computing
        if not len(own):
            return np.zeros(0), np.zeros(0)
        alone = time_outside(start[own], end[own], start[computing], end[computing])
        in_all = busy_us(start[self._all], end[self._all]) - busy_us(
            start[computing], end[computing]
        )
        return (end[own] - start[own]) / NS_PER_US, alone * max(in_all, 0) / max(alone.sum(), 1)

    def _served(self, carried: Mapping[int, Sequence[Flow]]) -> Iterator[tuple[int, list[Flow]]]:
        """The flows of each kernel that has any, by its position among the communicating ones.

        NCCL launches a batch as it is closed. So a kernel outside every range serves the ranges of
        its thread that have launched nothing since the kernel before it.
        """
        if not (carried and len(self._own)):
            return
        trace, ranges = self._trace, np.array(list(carried))
        wanted = np.isin(np.arange(len(trace.ranges)), ranges)
        # Not only the window's: a graph's kernels were launched, in effect, as it was captured.
        is_nccl = np.array([transport_of(name)[0] == "NCCL" for name in trace.kernel_names])
        of_process = trace.kernels.process == trace.kernels.process[self._own[0]]
        kernels = np.union1d(self._own, np.flatnonzero(of_process & is_nccl[trace.kernels.name]))
        thread, time = trace.kernels.origin_thread[kernels], trace.kernels.origin_time[kernels]
        around = innermost(trace.ranges, wanted, thread, time)
        silent = np.setdiff1d(ranges, around)
        threads = np.concatenate([thread, trace.ranges.thread[silent]])
        position = {kernel: at for at, kernel in enumerate(self._own.tolist())}
        waiting: dict[int, list[Flow]] = defaultdict(list)
        batch: dict[int, tuple[int, list[Flow]]] = {}  # the latest, and its kernel's name
        for at in np.argsort(np.concatenate([time, trace.ranges.start[silent]])).tolist():
            on = int(threads[at])
            if at >= len(kernels):
                waiting[on] += carried[silent[at - len(kernels)]]
                continue
            name = trace.kernels.name[kernels[at]]
            if around[at] != ABSENT:
                served, waiting[on], batch[on] = list(carried[around[at]]), [], (ABSENT, [])
            elif is_nccl[name] and waiting[on]:
                batch[on] = name, (served := waiting.pop(on))
            else:  # a large batch takes several kernels
                served = batch[on][1] if on in batch and batch[on][0] == name else []
            served = [flow for flow in served if flow.calls]
            if served and kernels[at] in position:
                yield position[kernels[at]], served


def _row(rank: int, steps: int, flow: Flow) -> Collective:
    call = flow.call
    purpose, scheme = flow.purpose
    row = Collective(rank, call.op, purpose, flow.calls, steps, flow.bytes, call.bits, call.type)
    row.group_size, row.group_stride, row.scheme = call.group_size, call.group_stride, scheme
    row.transport = row.transport if call.on_gpu else ON_HOST
    if "owned" in call.traits or purpose not in _OF_NO_RUNNING_LAYER:
        row.module = flow.module
    if flow.total_us:
        row.total_us, row.exposed_us = flow.total_us, flow.exposed_us
    return row


def _folded(rows: list[Collective]) -> list[Collective]:
    """One row for each kind and layer, and then for all blocks that are called equally often."""
    folded = []
    for alike in _grouped(rows, by_block=True):
        folded.append(row := _sum(alike))
        head, index, tail = split_index(row.module or "")
        if index is not None and "*" not in head and f"{head}{index}{tail}" == row.module:
            row.module, row.blocks = f"{head}*{tail}", str(index)
    return [_sum(alike) for alike in _grouped(folded, by_block=False)]


def _grouped(rows: list[Collective], by_block: bool) -> Iterable[list[Collective]]:
    groups = defaultdict(list)
    for row in rows:
        kind = replace(row, calls=0 if by_block else row.calls, bytes=None, blocks="")
        groups[astuple(replace(kind, total_us=None, exposed_us=None))].append(row)
    return groups.values()


def _sum(rows: list[Collective]) -> Collective:
    row = replace(rows[0], calls=sum(each.calls for each in rows))
    row.blocks = " ".join(sorted((each.blocks for each in rows if each.blocks), key=int))
    if row.bytes is not None:
        row.bytes = sum(each.bytes or 0 for each in rows)
    if any(each.total_us is not None for each in rows):
        row.total_us = round(float(sum(each.total_us or 0 for each in rows)), 3)
        row.exposed_us = round(float(sum(each.exposed_us or 0 for each in rows)), 3)
    return row
