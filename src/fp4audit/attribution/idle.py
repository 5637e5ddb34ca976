"""Splits the time in which a GPU ran no kernel by what its host was doing."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fp4audit.attribution.calls import Attributor
from fp4audit.attribution.timeline import NS_PER_US, covered, time_outside
from fp4audit.audit.model import IdleTime
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord
from fp4audit.readers.trace import ABSENT, Column, Trace

# Between two launches, the Python of a layer takes up to about half of this.
_STALL_NS = 2_000_000
# A call that returns sooner has not waited for the GPU.
_LEAST_WAIT_NS = 50_000
Spans = NDArray[np.int64]  # a row of starts and a row of ends


def idle_times(
    record: ProcessRecord, attributor: Attributor, steps: Sequence[int]
) -> list[IdleTime]:
    """The causes in the median one of these traced steps. A run without looks at its host has none.

    Collections and the optimizer are timed. Of the other gaps, a loader gets its share of the looks
    that fell into them. The long ones are then other work, and the short ones launches, unless a
    synchronization took away the lead that would have hidden them.
    """
    trace, step_ends = attributor.trace, attributor.step_ends(record.pid)
    is_own = trace.kernels.process == record.pid
    if not (steps and is_own.any() and record.of(events.HostWork)):
        return []
    edges = np.array([step_ends[step] for step in (steps[0] - 1, *steps)])
    host = _Host(record, {step: step_ends[step] for step in steps})
    gaps, step_of = _gaps(trace, is_own, edges)

    def in_a_step(time: Column) -> float:
        return float(np.median(np.bincount(step_of, time, len(steps)))) / NS_PER_US

    # Each takes what those before it have left. A wait for other ranks is not idle time.
    taken = _blocking_collectives(record, attributor)
    left, rows = time_outside(*gaps, *taken), []
    optimizer = attributor.spans_of("optimizer", record.pid)
    for cause, spans, source in (
        ("garbage-collection", host.collections, host.collecting_line),
        ("optimizer", optimizer, host.line(_holds(optimizer, host.moments))),
    ):
        taken = np.hstack([taken, spans])
        before, left = left, time_outside(*gaps, *taken)
        rows.append((cause, in_a_step(before - left), source))

    is_long, is_free = left >= _STALL_NS, ~_holds(taken, host.moments)
    in_long, in_short = (is_free & _holds(gaps[:, of], host.moments) for of in (is_long, ~is_long))
    long_us, short_us = in_a_step(left * is_long), in_a_step(left * ~is_long)
    loading_long, loading_short = (
        (host.is_loading & looks).sum() / max(looks.sum(), 1) for looks in (in_long, in_short)
    )
    loading_us = long_us * loading_long + short_us * loading_short
    rows.append(("data-loading", loading_us, host.line(host.is_loading & (in_long | in_short))))
    rows.append(("other-work", long_us * (1 - loading_long), host.line(in_long & ~host.is_loading)))

    waits = _waits(trace, record.pid, edges)
    busy = trace.kernels.start[is_own], trace.kernels.end[is_own]
    lost = _lost_leads(waits, np.diff(covered(*busy, waits), axis=0)[0], gaps, left * ~is_long)
    after_waits = lost.sum() / max(left[~is_long].sum(), 1)
    # A wait draws looks by its length, and is to count by what it cost.
    weights = np.append(lost / (waits[1] - waits[0]), 0)[_index_in(waits, host.moments)]
    short_us *= 1 - loading_short
    rows.append(("synchronization", short_us * after_waits, host.line(weights)))
    rows.append(("launches", short_us * (1 - after_waits), None))
    found = (IdleTime(record.rank, cause, round(float(us), 1), line) for cause, us, line in rows)
    return [row for row in found if row.step_us > 0]


class _Host:
    """The probe's record of the host, on the trace's clock. Both clocks have each step's end."""

    def __init__(self, record: ProcessRecord, step_ends: Mapping[int, int]) -> None:
        ends = [step for step in record.of(events.Step) if step.number in step_ends]
        seen = [(work, span) for work in record.of(events.HostWork) for span in work.spans]
        origin_s, origin_ns = ends[0].time, step_ends[ends[0].number]
        known = (np.array([step.time for step in ends]) - origin_s) * 1e9
        drift = np.array([step_ends[step.number] - origin_ns for step in ends]) - known
        times = (np.array([span for _, span in seen]).reshape(-1, 2).T - origin_s) * 1e9
        spans = origin_ns + (times + np.interp(times, known, drift)).astype(np.int64)
        kinds = np.array([work.kind for work, _ in seen], str)
        lines = np.array([work.source for work, _ in seen], object)
        collects = kinds == events.COLLECTING
        self.collections: Spans = spans[:, collects]
        self.collecting_line = _heaviest(lines[collects], np.diff(self.collections, axis=0)[0])
        # Of each look at the stack.
        self.moments: Column = spans[0, ~collects]
        self.is_loading = kinds[~collects] == events.LOADING
        self._lines = lines[~collects]

    def line(self, weights: NDArray[np.bool_ | np.float64]) -> str | None:
        return _heaviest(self._lines, weights)


def _heaviest(lines: NDArray[np.object_], weights: NDArray[np.generic]) -> str | None:
    totals: Counter[str | None] = Counter()
    for line, weight in zip(lines.tolist(), weights.tolist(), strict=True):
        totals[line] += weight
    return next((line for line, weight in totals.most_common(1) if weight), None)


def _gaps(trace: Trace, is_own: NDArray[np.bool_], edges: Column) -> tuple[Spans, Column]:
    """The gaps before the kernels that were launched between `edges`, and the step of each."""
    kernels = trace.kernels
    own = np.flatnonzero(is_own)[np.argsort(kernels.start[is_own], kind="stable")]
    start, launched = kernels.start[own], kernels.launched[own]
    launched = np.where(launched == ABSENT, start, launched)
    free_at = np.maximum.accumulate(np.append(edges[0], kernels.end[own]))[:-1]
    # A kernel that starts long after its launch waited for a copy or a stream, and not the host.
    end = np.where(start - np.maximum(launched, free_at) < _STALL_NS, start, launched)
    chosen = (end > free_at) & (edges[0] <= launched) & (launched < edges[-1])
    step = np.searchsorted(edges, launched[chosen], side="right") - 1
    return np.array([free_at[chosen], end[chosen]]), step


def _blocking_collectives(record: ProcessRecord, attributor: Attributor) -> Spans:
    on_host = {call.id for call in record.of(events.Collective) if not call.on_gpu}
    carried, ranges = attributor.collective_ranges(record.pid), attributor.trace.ranges
    chosen = [index for index, sites in carried.items() if on_host.issuperset(sites)]
    return np.array([ranges.start[chosen], ranges.end[chosen]])


def _waits(trace: Trace, pid: int, edges: Column) -> Spans:
    process, start, end = trace.waits[:, np.argsort(trace.waits[1])]
    chosen = (process == pid) & (end - start >= _LEAST_WAIT_NS)
    chosen &= (edges[0] <= start) & (start < edges[-1])
    return np.array([start[chosen], end[chosen]])


def _lost_leads(waits: Spans, leads: Column, gaps: Spans, idle: Column) -> Column:
    """For each wait, the idle time after it that the host would have been ahead by without it.

    So a host that is late anyway, and finds nothing to wait for, is not told to stop waiting.
    """
    following = np.bincount(np.searchsorted(waits[0], gaps[1]), idle, len(leads) + 1)[1:]
    left, unspent = leads.tolist(), []
    for wait, time in enumerate(following.astype(np.int64).tolist()):
        unspent.append(wait)
        while time and unspent:
            spent = min(time, left[unspent[-1]])
            time -= spent
            left[unspent[-1]] -= spent
            if not left[unspent[-1]]:
                unspent.pop()
    return leads - np.array(left, np.int64)


def _holds(spans: Spans, moments: Column) -> NDArray[np.bool_]:
    return time_outside(moments, moments + 1, *spans) <= 0


def _index_in(spans: Spans, moments: Column) -> Column:
    """For each moment, which of these ordered spans holds it, or ABSENT."""
    latest = np.searchsorted(spans[0], moments, side="right") - 1
    return np.where(_holds(spans, moments), latest, ABSENT)
