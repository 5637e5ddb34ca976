"""Streams the Chrome trace that PyTorch's profiler, Kineto, exports.

Operators become ranges, named as `torch.autograd.profiler.emit_nvtx` names them, so that one
grammar serves both profilers: `aten::mm, sizes = [[8, 4], [4, 2]], types = ["float", "float"]`.
A collective becomes a range that `trace.COLLECTIVE` matches.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fp4audit import limits
from fp4audit.data import load_rules
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.readers.json_stream import JsonStream, MalformedError
from fp4audit.readers.trace import ABSENT, WAITING_CALLS, Column, Kernels, Numbering, Ranges, Trace
from fp4audit.readers.unpack import open_contents

Event = dict[str, Any]
_HEADER_KEYS = ("schemaVersion", "deviceProperties", "distributedInfo", "baseTimeNanoseconds")
_MODULE_CALL = "nn.Module: "
_COLLECTIVE = "record_param_comms"
# What a value of the wrong type or size raises.
_DAMAGE = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


def read(path: Path) -> Trace:
    """The kernels and the ranges of a trace, plain or compressed."""
    with open_contents(path) as contents:
        return parse(path, contents.text())


def parse(path: Path, file: TextIO) -> Trace:
    try:
        return _parse(JsonStream(file))
    except MalformedError as error:
        raise InputError(f"{path}: {error}") from error
    except UnrelatedFileError:
        raise UnrelatedFileError(f"{path}: JSON, but not a trace of PyTorch's profiler") from None


def _parse(stream: JsonStream) -> Trace:
    events = _Events()
    header: Event = {}
    has_events = stream.peek() == "["
    if has_events:
        events.add(stream.items())
    else:
        for key in stream.keys():  # noqa: SIM118
            if key == "traceEvents" and stream.peek() == "[":
                has_events = True
                events.add(stream.items())
            elif key in _HEADER_KEYS:
                header[key] = stream.value()
            else:
                stream.value()
    stream.finish()
    if not (events.is_kineto or (has_events and (header or not events.count))):
        raise UnrelatedFileError
    return _describe(events.trace(), header, events.device)


class _Events:
    """Keeps a few integers of each event that matters."""

    def __init__(self) -> None:
        self.count = 0
        self.is_kineto = False
        self.device: object = None
        self._kernels, self._launches, self._ranges = array("q"), array("q"), array("q")
        self._waits = array("q")
        self._kernel_names, self._range_names = Numbering[str](), Numbering[str]()
        self._threads = Numbering[tuple[object, object]]()
        self._operators = re.compile(load_rules("ranges")["kineto"]["operators"], re.VERBOSE)
        self._handlers: dict[str, Callable[[Event], None]] = {
            "kernel": self._kernel,
            "cuda_runtime": self._launch,
            "cuda_driver": self._launch,
            "cpu_op": self._operator,
            "user_annotation": self._annotation,
            "python_function": self._python_call,
            # Before PyTorch 1.13.
            "Kernel": self._kernel,
            "Runtime": self._launch,
            "Operator": self._operator,
        }

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self.count += 1
            if not isinstance(event, dict):
                raise UnrelatedFileError
            try:
                handler = self._handlers.get(event.get("cat", ""))
                if handler and event.get("ph") == "X":
                    self.is_kineto = True
                    handler(event)
            except KeyError as error:
                raise MalformedError(f"event {self.count:,} has no {error}") from None
            except _DAMAGE as error:
                raise MalformedError(f"event {self.count:,} is damaged: {error}") from None

    def trace(self) -> Trace:
        name, correlation, start, end = _columns(self._kernels, 4)
        ranges = Ranges(*_columns(self._ranges, 5))
        launches = _columns(self._launches, 4)
        ids, pids, threads, times = launches[:, np.lexsort((launches[3], launches[0]))]
        row = np.searchsorted(ids, correlation)  # of nested calls, the outermost
        row[(np.append(ids, ABSENT)[row] != correlation) | (correlation == ABSENT)] = len(ids)
        process, thread, launched = (np.append(of, ABSENT)[row] for of in (pids, threads, times))
        # A kernel may have been launched before the recording began.
        hosts = np.unique(pids if len(pids) else ranges.process)
        if len(hosts) == 1:
            process[:] = hosts[0]
        gaps = []
        if np.any((ids[1:] == ids[:-1]) & (pids[1:] != pids[:-1]) & (ids[1:] != ABSENT)):
            lack = "The trace is a merge of several processes whose kernels cannot be told apart."
            gaps.append((lack, "Give each process's own file."))
        kernels = Kernels(name, process, start, end, launched, thread, launched)
        trace = Trace(list(self._kernel_names), kernels, list(self._range_names), ranges, gaps=gaps)
        return replace(trace, waits=_columns(self._waits, 3))

    def _kernel(self, event: Event) -> None:
        if not self._kernels:
            self.device = event.get("args", {}).get("device")
        name = self._kernel_names[_name(event)]
        self._kernels.extend((name, _correlation(event), *_span(event)))

    def _launch(self, event: Event) -> None:
        self._launches.extend((_correlation(event), *self._host(event), _nanoseconds(event["ts"])))
        if event.get("name", "").startswith(WAITING_CALLS):
            self._waits.extend((self._host(event)[0], *_span(event)))

    def _annotation(self, event: Event) -> None:
        self._range(_name(event), event)

    def _python_call(self, event: Event) -> None:
        if event["name"].startswith(_MODULE_CALL):
            self._annotation(event)

    def _operator(self, event: Event) -> None:
        if match := self._operators.fullmatch(event["name"]):
            name, arguments = _name(event), event.get("args", {})
            if match["product"] and "Input Dims" in arguments:
                sizes, types = arguments["Input Dims"], arguments.get("Input type", [])
                name += f", sizes = {json.dumps(sizes)}, types = {json.dumps(types)}"
            self._range(name, event)
        elif event["name"] == _COLLECTIVE and (collective := _collective(event.get("args", {}))):
            self._range(_name({"name": collective}), event)

    def _range(self, name: str, event: Event) -> None:
        self._ranges.extend((self._range_names[name], *self._host(event), *_span(event)))

    def _host(self, event: Event) -> tuple[int, int]:
        """The process, and a number for the thread that no other process shares."""
        pid = event["pid"]
        is_label = isinstance(pid, str) and not pid.isdecimal()
        return ABSENT if is_label else int(pid), self._threads[pid, event["tid"]]


def _name(event: Event) -> str:
    name: str = event["name"]
    # JSON can spell half a surrogate pair, which no file can hold.
    return name if name.isascii() else name.encode(errors="replace").decode()


def _collective(facts: Event) -> str | None:
    if not {"Collective name", "dtype", "Group size"} <= facts.keys():
        return None
    name = str(facts["Collective name"])
    ends = ("Out",) if "all_to_all" in name else ("In", "Out")
    sizes = (facts.get(f"{end} msg nelems") for end in ends)
    elements = max((size for size in sizes if isinstance(size, int)), default="unknown")
    group = facts.get("Process Group Description", "")
    return f"nccl {name}: {elements} {facts['dtype']} among {facts['Group size']} of {group}"


def _correlation(event: Event) -> int:
    return int(event.get("args", {}).get("correlation", ABSENT))


def _span(event: Event) -> tuple[int, int]:
    start = _nanoseconds(event["ts"])
    return start, start + max(_nanoseconds(event["dur"]), 0)


def _nanoseconds(microseconds: float | str) -> int:
    if isinstance(microseconds, int):  # may count from 1970, beyond a float's precision
        return microseconds * 1000
    return round(float(microseconds) * 1000)


def _columns(rows: "array[int]", width: int) -> Column:
    return np.frombuffer(rows, dtype=np.int64).reshape(-1, width).T


def _describe(trace: Trace, header: Event, device: object) -> Trace:
    """Add what the header says of the GPU and of the distributed job."""
    try:
        devices = header.get("deviceProperties") or [{}]
        gpu = next((gpu for gpu in devices if gpu.get("id") == device), devices[0])
        major, minor = _whole(gpu, "computeMajor"), _whole(gpu, "computeMinor")
        job = header.get("distributedInfo") or {}
        return replace(
            trace,
            gpu=_name(gpu) if gpu.get("name") else None,
            compute_capability=None if major is None else f"{major}.{minor or 0}",
            producer="PyTorch profiler",
            rank=_whole(job, "rank"),
            world_size=_whole(job, "world_size") or None,
            created=_created(trace, int(header.get("baseTimeNanoseconds") or 0)),
        )
    except _DAMAGE as error:
        raise MalformedError(f"the trace's header is damaged: {error}") from None


def _created(trace: Trace, base_ns: int) -> str | None:
    """Times count from the header's base, or in older traces from 1970."""
    seconds = (base_ns + int(trace.kernels.start[0])) / 1e9 if len(trace.kernels) else 0
    if not 1e9 < seconds < 1e10:  # no date, but the clock of a rewritten trace
        return None
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def _whole(holder: Event, key: str) -> int | None:
    number = int(float(value)) if (value := holder.get(key)) is not None else ABSENT
    if number > limits.WORLD_SIZE:
        raise ValueError(f"{key} is {number}")
    return number if number >= 0 else None
