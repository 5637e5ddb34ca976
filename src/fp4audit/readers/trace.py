"""The trace type that every reader gives: columns of kernels and of named ranges."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]
ABSENT = -1
# The name of a range around a collective: "nccl allreduce: 1024 Float among 8 of mesh_dp".
COLLECTIVE = re.compile(
    r"nccl (?P<name>\w+): (?P<elements>\d{1,12}) (?P<type>\w+) "
    r"among (?P<size>\d{1,7}) of (?P<group>.*)"
)
# The calls in which the host may wait for the GPU to finish, by the start of their names.
WAITING_CALLS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy")
Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int]):
    """Gives each distinct key a number, from 0 in the order of first use."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


def distinct(values: Column) -> Column:
    if len(values) and values.min() >= 0 and values.max() < len(values):
        return np.flatnonzero(np.bincount(values))
    # Runs are long in a trace, so dropping repeats first leaves little to sort.
    return _without_repeats(np.sort(_without_repeats(values)))


def _without_repeats(values: Column) -> Column:
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])


@dataclass(frozen=True)
class Kernels:
    """One entry for each kernel that ran. Times are nanoseconds on the trace's own clock."""

    name: Column  # index into Trace.kernel_names
    process: Column  # the pid
    start: Column
    end: Column
    launched: Column  # when the host launched it, or the graph that holds it; ABSENT if unknown
    # Where to look for enclosing ranges: the launch, or for a replayed kernel its capture.
    origin_thread: Column  # unique across processes; ABSENT if unknown
    origin_time: Column

    def __len__(self) -> int:
        return len(self.name)


@dataclass(frozen=True)
class Ranges:
    """Named spans of host time: NVTX ranges or profiler annotations. A mark has no length."""

    name: Column  # index into Trace.range_names
    process: Column
    thread: Column
    start: Column
    end: Column

    def __len__(self) -> int:
        return len(self.name)


@dataclass(frozen=True)
class Trace:
    kernel_names: list[str]
    kernels: Kernels
    range_names: list[str]
    ranges: Ranges
    gpu: str | None = None
    compute_capability: str | None = None  # "9.0"
    producer: str | None = None  # "Nsight Systems 2025.3.1"
    # Evidence that the profiler lost or could not see, each with how to capture it.
    gaps: list[tuple[str, str]] = field(default_factory=list)  # what is missing, and the fix
    # Where the file says which process of a distributed job it is of.
    rank: int | None = None
    world_size: int | None = None
    created: str | None = None  # when its first kernel ran, in ISO 8601
    # The process, start and end of each of the WAITING_CALLS, as three rows.
    waits: Column = field(default_factory=lambda: np.empty((3, 0), np.int64))

    @classmethod
    def empty(cls) -> "Trace":
        nothing = np.empty(0, np.int64)
        kernels = Kernels(*[nothing] * len(fields(Kernels)))
        return cls([], kernels, [], Ranges(*[nothing] * len(fields(Ranges))))
