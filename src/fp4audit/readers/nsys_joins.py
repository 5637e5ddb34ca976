"""Joins a kernel of an nsys export to the host event that caused it.

A global id holds the thread in bits 0 to 23, the pid in bits 24 to 47 and the host above them.
Correlation ids and graph node ids are unique only within a process.
"""

from typing import NamedTuple

import numpy as np

from fp4audit.readers.trace import ABSENT, Column, distinct

_THREAD_BITS = 24
_PID_MASK = 0xFFFFFF
# Instantiating a graph is one hop and each clone another; a longer chain is a cycle.
_MAX_HOPS = 64


class Calls(NamedTuple):
    """Calls into the CUDA runtime and driver."""

    thread: Column
    correlation: Column
    time: Column


class GraphNodes(NamedTuple):
    """Creations of graph nodes: by capture, or as a copy of an original."""

    thread: Column
    node: Column
    original: Column
    time: Column


def pid(global_id: Column) -> Column:
    return np.where(global_id == ABSENT, ABSENT, (global_id >> _THREAD_BITS) & _PID_MASK)


def fill_in_process(process: Column, calls: Calls) -> Column:
    """Gives kernels whose process is NULL to the only process that called CUDA, if there is one."""
    unknown = process == ABSENT
    if unknown.any() and len(callers := distinct(calls.thread >> _THREAD_BITS)) == 1:
        return np.where(unknown, callers[0] << _THREAD_BITS, process)
    return process


def launches(process: Column, correlation: Column, calls: Calls) -> tuple[Column, Column]:
    """The thread and time of each kernel's launch. Of nested calls, the outermost counts."""
    row = _Index(calls.thread, calls.correlation, rank=calls.time).find(process, correlation)
    return _take(calls.thread, row), _take(calls.time, row)


def captures(process: Column, node: Column, nodes: GraphNodes) -> tuple[Column, Column]:
    """The thread and time at which each replayed kernel was captured, where that was recorded."""
    is_root = (nodes.original == ABSENT) | (nodes.original == 0) | (nodes.original == nodes.node)
    # A copy can have a second row that omits its original.
    index = _Index(nodes.thread, nodes.node, rank=np.where(is_root, nodes.time, -(2**63)))
    rows = np.arange(len(is_root), dtype=np.int64)
    parent = np.where(is_root, rows, index.find(nodes.thread, nodes.original))
    root = parent
    for _ in range(_MAX_HOPS.bit_length()):
        root = _take(root, root)
    root[~is_root[root]] = ABSENT
    row = _take(root, index.find(process, np.where(node == 0, ABSENT, node)))
    return _take(nodes.thread, row), _take(nodes.time, row)


class _Index:
    """Finds rows by process and id. Of rows that share both, the lowest rank wins."""

    def __init__(self, global_id: Column, ids: Column, rank: Column) -> None:
        self._by_process: dict[int, tuple[Column, Column]] = {}
        for process, rows in _split_by_process(global_id).items():
            rows = rows[np.argsort(ids[rows], kind="stable")]
            sorted_ids = ids[rows]
            same = sorted_ids[1:] == sorted_ids[:-1]
            tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
            rows[tied] = rows[tied][np.lexsort((rank[rows[tied]], sorted_ids[tied]))]
            self._by_process[process] = sorted_ids, rows

    def find(self, global_id: Column, ids: Column) -> Column:
        found = np.full(len(ids), ABSENT, dtype=np.int64)
        for process, asking in _split_by_process(global_id).items():
            if process in self._by_process:
                sorted_ids, rows = self._by_process[process]
                wanted = ids[asking]
                at = np.minimum(np.searchsorted(sorted_ids, wanted), len(rows) - 1)
                hit = (sorted_ids[at] == wanted) & (wanted != ABSENT)
                found[asking] = np.where(hit, rows[at], ABSENT)
        return found


def _split_by_process(global_id: Column) -> dict[int, Column]:
    process = global_id >> _THREAD_BITS
    return {key: np.flatnonzero(process == key) for key in distinct(process).tolist()}


def _take(column: Column, row: Column) -> Column:
    """`column[row]`, with ABSENT for an absent row."""
    if not len(column):
        return np.full(len(row), ABSENT, dtype=np.int64)
    return np.where(row == ABSENT, ABSENT, column[row])
