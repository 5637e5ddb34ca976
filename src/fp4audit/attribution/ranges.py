"""Which range a thread was in at a given time."""

import numpy as np
from numpy.typing import NDArray

from fp4audit.readers.trace import ABSENT, Column, Ranges


def innermost(ranges: Ranges, wanted: NDArray[np.bool_], thread: Column, time: Column) -> Column:
    """For each point, the index of the latest-started wanted range around it, or ABSENT.

    A range holds its start but not its end, so a mark holds nothing. Ranges may cross. Of those
    that start together the shortest wins, and of equal ones the last.
    """
    found = np.full(len(time), ABSENT, dtype=np.int64)
    chosen = np.flatnonzero(wanted & (ranges.thread != ABSENT))
    if not len(chosen):
        return found
    points_by_thread = _group(thread)
    for thread_id, members in _group(ranges.thread[chosen]).items():
        points = points_by_thread.get(thread_id)
        if points is None:
            continue
        own = _outermost_first(ranges, chosen[members])
        position = _search(ranges.start[own], ranges.end[own], time[points])
        found[points] = np.where(position == ABSENT, ABSENT, own[position])
    return found


def parents(ranges: Ranges, wanted: NDArray[np.bool_]) -> Column:
    """For each wanted range, the index of the nearest wanted one around it, or ABSENT."""
    found = np.full(len(ranges), ABSENT, dtype=np.int64)
    chosen = np.flatnonzero(wanted)
    for members in _group(ranges.thread[chosen]).values():
        own = _outermost_first(ranges, chosen[members])
        # Of two that end together, the outer one counts as ending later.
        ending_order = np.argsort(np.argsort(-ranges.end[own], kind="stable"))
        outer = _last_to_outlive(-ending_order)
        found[own] = np.where(outer == ABSENT, ABSENT, own[outer])
    return found


def _group(values: Column) -> dict[int, Column]:
    """The positions of each distinct value, in rising order."""
    order = np.argsort(values, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(values[order])) + 1)
    return {int(values[group[0]]): group for group in groups if len(group)}


def _outermost_first(ranges: Ranges, indices: Column) -> Column:
    start = ranges.start[indices]
    if np.all(start[1:] > start[:-1]):
        return indices
    return indices[np.lexsort((-ranges.end[indices], start))]


def _search(start: Column, end: Column, time: Column) -> Column:
    """`innermost` on one thread, whose ranges are sorted by start."""
    position = np.searchsorted(start, time, side="right") - 1
    position[np.maximum.accumulate(end)[position] <= time] = ABSENT
    # Some range holds each remaining point. If the last one to start has already ended, the
    # answer is an earlier one that outlives it: one pass for each level of nesting.
    pending = np.flatnonzero((position != ABSENT) & (end[position] <= time))
    if len(pending):
        outer = _last_to_outlive(end)
        while len(pending):
            position[pending] = candidates = outer[position[pending]]
            pending = pending[end[candidates] <= time[pending]]
    return position


def _last_to_outlive(end: Column) -> Column:
    """For each range, the nearest earlier one that ends later, or ABSENT."""
    outer = np.arange(len(end), dtype=np.int64) - 1
    outer[end == np.maximum.accumulate(end)] = ABSENT
    pending = np.flatnonzero(outer != ABSENT)
    # Pointer jumping: taking over a candidate's pointer skips all that it has already ruled out.
    while len(pending := pending[end[outer[pending]] <= end[pending]]):
        outer[pending] = outer[outer[pending]]
    return outer
