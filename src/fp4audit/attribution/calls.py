"""Gives each kernel of a probed process its role, and each GEMM call its kernels and casts."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fp4audit.attribution.casts import owners_of_casts
from fp4audit.attribution.ranges import innermost
from fp4audit.audit.model import ROLES
from fp4audit.kernels.classifier import Classifier, KernelClass
from fp4audit.probe.labels import LABEL
from fp4audit.readers.trace import ABSENT, Column, Trace


@dataclass(frozen=True)
class Label:
    kind: str
    number: int
    related: tuple[int, ...]  # a GEMM's weight casts; the further collectives of a batch


@dataclass
class GemmCall:
    """One execution of a call site. Kernels are indices into the trace."""

    site: int
    cast_weight: bool
    kernels: list[int] = field(default_factory=list)
    casts: list[int] = field(default_factory=list)


@dataclass
class Attribution:
    kernels: Column  # those of the window
    roles: Column  # for each of them, an index into ROLES
    calls: list[GemmCall]
    stray_gemms: list[int]  # GEMM kernels launched outside every call that the probe saw
    launches: dict[int, int]  # how often each site was called in the window


class Attributor:
    def __init__(self, trace: Trace, classifier: Classifier) -> None:
        self.trace = trace
        self.classes = [classifier.classify(name) for name in trace.kernel_names]
        self._labels = [_parse(name) for name in trace.range_names]
        kinds = np.array([label.kind if label else "" for label in self._labels], dtype=str)
        self._kinds = kinds[trace.ranges.name]
        self._call_range = self._enclosing(np.isin(self._kinds, ("gemm", "cast")))
        self._in_optimizer = self._enclosing(self._kinds == "optimizer") != ABSENT

    def step_ends(self, pid: int) -> dict[int, int]:
        """When each step of a process ended, on the host."""
        ranges = self.trace.ranges
        marks = np.flatnonzero((self._kinds == "step") & (ranges.process == pid))
        return {self._label(mark).number: int(ranges.start[mark]) for mark in marks}

    def spans_of(self, kind: str, pid: int) -> Column:
        """The starts and the ends of a process's ranges of one kind, as two rows."""
        ranges = self.trace.ranges
        chosen = (self._kinds == kind) & (ranges.process == pid)
        return np.array([ranges.start[chosen], ranges.end[chosen]])

    def collective_ranges(self, pid: int) -> dict[int, tuple[int, ...]]:
        """The collectives that each range of a process carries."""
        found = np.flatnonzero((self._kinds == "collective") & (self.trace.ranges.process == pid))
        labels = {index: self._label(index) for index in found.tolist()}
        return {index: (each.number, *each.related) for index, each in labels.items()}

    def attribute(
        self, pid: int, window: tuple[int, int] | None, *, is_alone: bool = False
    ) -> Attribution:
        kernels, ranges = self.trace.kernels, self.trace.ranges
        chosen = kernels.process == pid
        if is_alone:  # its collectives' kernels only stand in for peers
            chosen &= self._enclosing(self._kinds == "collective") == ABSENT
        called = (self._kinds == "gemm") & (ranges.process == pid)
        if window:
            launched = np.where(kernels.launched == ABSENT, kernels.start, kernels.launched)
            chosen &= (window[0] <= launched) & (launched < window[1])
            called &= (window[0] <= ranges.start) & (ranges.start < window[1])
        indices = np.flatnonzero(chosen)
        # Launch order on each thread; within the replay of a graph, the order of its capture.
        order = (kernels.origin_time, kernels.launched, kernels.origin_thread)
        indices = indices[np.lexsort([column[indices] for column in order])]
        roles = [self._role(kernel) for kernel in indices.tolist()]
        calls, stray = self._group(indices.tolist(), roles)
        launches: dict[int, int] = defaultdict(int)
        for index in np.flatnonzero(called):
            launches[self._label(index).number] += 1
        role_indices = np.array([ROLES.index(role) for role in roles], dtype=np.int64)
        return Attribution(indices, role_indices, calls, stray, dict(launches))

    def class_of(self, kernel: int) -> KernelClass:
        return self.classes[int(self.trace.kernels.name[kernel])]

    def _role(self, kernel: int) -> str:
        named = self.class_of(kernel)
        enclosing = self._call_range[kernel]
        if named.role == "communication":
            return named.role
        if self._in_optimizer[kernel]:
            return "optimizer"
        if enclosing == ABSENT:
            return named.role
        if self._label(enclosing).kind == "cast" or named.role == "quantization":
            return "quantization"
        return "gemm"

    def _group(self, indices: list[int], roles: list[str]) -> tuple[list[GemmCall], list[int]]:
        """Gathers kernels into GEMM calls, and gives each cast to the call that it serves."""
        kernels = self.trace.kernels
        calls: dict[tuple[int, int], GemmCall] = {}
        firsts: list[int] = []  # the first kernel of each call
        others: list[int] = []  # attention, and GEMM kernels outside every call
        stray: list[int] = []
        loose: list[int] = []
        # Cast numbers are a process's own.
        enclosing_ranges = set(self._call_range[indices].tolist()) - {ABSENT}
        weight_casts = {n for index in enclosing_ranges for n in self._label(index).related}
        waiting: dict[int, list[int]] = defaultdict(list)
        for kernel, role in zip(indices, roles, strict=True):
            enclosing = int(self._call_range[kernel])
            label = None if enclosing == ABSENT else self._label(enclosing)
            if label and label.kind == "gemm":
                is_replay = kernels.launched[kernel] != kernels.origin_time[kernel]
                key = (enclosing, int(kernels.launched[kernel]) if is_replay else 0)
                if key not in calls:
                    casts = [cast for number in label.related for cast in waiting.pop(number, [])]
                    calls[key] = GemmCall(label.number, bool(label.related), casts=casts)
                    firsts.append(kernel)
                if role != "communication":
                    call = calls[key]
                    (call.casts if role == "quantization" else call.kernels).append(kernel)
            elif role in ("gemm", "attention"):
                others.append(kernel)
                if role == "gemm" and "epilogue" not in self.class_of(kernel).tags:
                    stray.append(kernel)
            elif label and label.number in weight_casts and role == "quantization":
                waiting[label.number].append(kernel)
            elif role == "quantization" and "step-level" not in self.class_of(kernel).tags:
                loose.append(kernel)
        found = list(calls.values())
        follows = np.array(["after-gemm" in self.class_of(cast).tags for cast in loose], bool)
        owners = owners_of_casts(kernels, _column(firsts), _column(others), _column(loose), follows)
        for cast, owner in zip(loose, owners.tolist(), strict=True):
            if owner != ABSENT:
                found[owner].casts.append(cast)
        return [call for call in found if call.kernels], stray

    def _enclosing(self, wanted: NDArray[np.bool_]) -> Column:
        kernels = self.trace.kernels
        return innermost(self.trace.ranges, wanted, kernels.origin_thread, kernels.origin_time)

    def _label(self, range_index: int | np.integer) -> Label:
        label = self._labels[int(self.trace.ranges.name[range_index])]
        assert label is not None
        return label


def _column(kernels: list[int]) -> Column:
    return np.array(kernels, dtype=np.int64)


def _parse(name: str) -> Label | None:
    match = LABEL.fullmatch(name)
    if match is None:
        return None
    related = tuple(map(int, match[3].split(","))) if match[3] else ()
    return Label(match[1], int(match[2]), related)
