"""Reads a run folder: its manifest, the probe's record of each process, traces and logs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from fp4audit import limits
from fp4audit.capture.run_folder import (
    FORMAT_VERSION,
    JOB_LOG,
    MANIFEST,
    NSYS_EXPORT,
    Manifest,
    decode_event,
    read_manifest,
)
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.probe import events
from fp4audit.probe.events import Event, Problem, Process, Step
from fp4audit.probe.folders import CUBLASLT_SUFFIX, KINETO_SUFFIX, LOADED_MARKER, RECORD_SUFFIX
from fp4audit.readers import kineto, nsys_sqlite
from fp4audit.readers.archives import unpacked
from fp4audit.readers.formats import Format, detect
from fp4audit.readers.trace import Trace
from fp4audit.readers.unpack import open_contents
from fp4audit.wording import say, some

Kind = TypeVar("Kind", bound=Event)
_LONGEST_PIECE = 1 << 16  # of a log's line, which may be endless


@dataclass
class ProcessRecord:
    pid: int
    in_order: list[Event] = field(default_factory=list)
    _events: dict[type[Event], list[Event]] = field(default_factory=lambda: defaultdict(list))
    _windows: dict[int, int] = field(default_factory=dict)  # by each event's id

    def add(self, event: Event) -> None:
        self.in_order.append(event)
        self._events[type(event)].append(event)
        if opened := self.of(events.Opened):
            self._windows[id(event)] = opened[-1].window

    def window_of(self, event: Event) -> int | None:
        """The window that recorded an event. The first format of run folders had none."""
        return self._windows.get(id(event))

    def calls_in(self, steps: list[int]) -> Counter[int]:
        """How often each site was called in these steps; without any, in all."""
        counts: Counter[int] = Counter()
        for calls in self.of(events.Calls):
            if calls.step in steps or not steps:
                counts.update(calls.counts)
        return counts

    def of(self, kind: type[Kind]) -> list[Kind]:
        return cast(list[Kind], self._events[kind])

    @property
    def process(self) -> Process:
        return (self.of(Process) or [Process(rank=0, world_size=0)])[-1]

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def steps(self) -> list[Step]:
        """The steps without those of start-up. All up to the capture of a graph are warm-up."""
        captured = max((rewind.after for rewind in self.of(events.Rewind)), default=0)
        return [
            replace(step, phase=events.WARMUP) if step.number <= captured else step
            for step in self.of(Step)
            if self.as_counted(step.number) > 0
        ]

    def as_counted(self, step: int) -> int:
        """A step's number as the job counts, from 1."""
        return step - max((restart.after for restart in self.of(events.Restart)), default=0)

    @property
    def measured_steps(self) -> list[int]:
        return [step.number for step in self.steps if step.phase == events.MEASURED]

    @property
    def step_count(self) -> int:
        return self.steps[-1].count if self.steps else 0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = read_manifest(path / MANIFEST, Manifest, FORMAT_VERSION)
        except OSError as error:
            raise InputError(f"{path / MANIFEST}: cannot be read: {error}") from error
        self.records = [_read_record(file) for file in self.files(RECORD_SUFFIX)]
        self.has_probe = (path / LOADED_MARKER).exists()

    def files(self, suffix: str) -> list[Path]:
        """Each process's file with this suffix. An archive of macOS holds others that end alike."""
        found = self.path.glob(f"*{suffix}")
        return sorted(path for path in found if path.name.removesuffix(suffix).isdecimal())

    def trace_files(self) -> list[Path]:
        return [*self.path.glob(NSYS_EXPORT), *self.files(KINETO_SUFFIX)]

    def job_output(self) -> Iterator[str]:
        return _lines(list(self.path.glob(JOB_LOG)))

    def cublaslt_logs(self) -> Iterator[str]:
        return _lines(self.files(CUBLASLT_SUFFIX))


def read_trace(path: Path) -> Trace:
    if path.name != NSYS_EXPORT:
        return kineto.read(path)
    return replace(nsys_sqlite.read(path), waits=nsys_sqlite.read_waits(path))


@contextmanager
def unpacked_runs(path: Path) -> Iterator[list[Path]]:
    """The run folders in an archive, for a command that takes nothing else of it."""
    with open_contents(path) as contents:
        if detect(contents) not in (Format.TAR, Format.ZIP):
            raise UnrelatedFileError(f"{path}: not an archive, so it holds no run")
        with unpacked(path, contents) as folder:
            if not (runs := sorted(file.parent for file in folder.rglob(MANIFEST))):
                raise UnrelatedFileError(f"{path}: the archive holds no run")
            others = (f for f in folder.rglob("*") if not f.is_dir() and f.parent not in runs)
            if names := some(str(file.relative_to(folder)) for file in others):
                say(f"left out of {path}, as part of no run: {names}")
            yield runs


def _read_record(path: Path) -> ProcessRecord:
    record = ProcessRecord(int(path.stem))
    for number, line in enumerate(_finished_lines(path), start=1):
        try:
            record.add(decode_event(line))
        except ValueError as error:
            record.add(Problem(f"line {number} of {path.name} is damaged ({error})"))
            break
    return record


def _finished_lines(path: Path) -> Iterator[bytes]:
    """Yields a record's whole lines. The last is unfinished if the job was killed as it wrote."""
    with path.open("rb") as file:
        for line in iter(partial(file.readline, limits.LINE_BYTES + 1), b""):
            if len(line) > limits.LINE_BYTES:
                raise limits.too_large(path, limits.LINE_BYTES, "an event")
            if line.endswith(b"\n"):
                yield line


def _lines(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        with path.open(errors="replace") as file:
            yield from iter(partial(file.readline, _LONGEST_PIECE), "")
