"""What a run folder holds beside the probe's own files. Attribution needs nothing else."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from fp4audit import limits
from fp4audit.errors import InputError
from fp4audit.probe.events import EVENTS, Event
from fp4audit.probe.plan import Plan

_Kind = TypeVar("_Kind")
MANIFEST = "fp4audit-run.json"
JOB_LOG, PROFILER_LOG = "job.log", "nsys.log"
NSYS_REPORT, NSYS_EXPORT = "trace.nsys-rep", "trace.sqlite"
DOCTOR_FACTS = "doctor.json"  # only in a run of `doctor`
KEPT_SUFFIX, LOG_SUFFIX = ".trace", ".job.log"  # of the run and the job's log beside an audit
FORMAT_VERSION = 2
# By the start of an event's line.
_DECODERS = {f'{{"event": "{n}"'.encode(): msgspec.json.Decoder(kind) for n, kind in EVENTS.items()}
# Why nothing was started.
UNDER_NSYS, NO_NSYS = "under-nsys", "no-nsys"
# Why the job was stopped: it runs without the probe, shows no steps, could not be recorded, or was
# left running in the background by its launcher.
UNOBSERVED, STEPLESS, UNRECORDED, ABANDONED = "unobserved", "stepless", "unrecorded", "abandoned"
# Or, in a rehearsal: it needs real peers, or waits for something that will not come.
REFUSED, STALLED = "refused", "stalled"
UNGUARDED = "unguarded"  # or its supervisor was killed
CALLED_OFF = "called-off"  # or the job of another task had failed


@dataclass
class Ending:
    reason: str  # finished (the probe ended it), exited, timeout, interrupted, or as above
    exit_code: int | None = None
    error: str | None = None  # the last exception in the job's output
    profiler_said: str | None = None  # its first complaint
    was_silent: bool = False
    profiler_failure: str | None = None  # how it ended, if not well
    hidden_failure: str | None = None  # how a training process ended, though the command gave 0
    unobserved: str | None = None  # the command of a process that has torch but no probe
    cut_off: list[str] = field(default_factory=list)  # what may have been saving when it was ended
    left_running: list[str] = field(default_factory=list)  # the other processes that were ended
    time: float | None = None

    @property
    def has_started(self) -> bool:
        return self.reason not in (UNDER_NSYS, NO_NSYS)

    @property
    def has_exited_well(self) -> bool:
        return self.reason == "exited" and not (self.exit_code or self.hidden_failure)

    @property
    def has_ended_well(self) -> bool:
        return self.has_exited_well or self.reason == "finished"


@dataclass
class Reading:
    """Of one GPU, by NVML."""

    time: float
    gpu_uuid: str
    bytes_by_pid: dict[int, int]
    device_bytes: int | None
    sm_mhz: int | None
    watts: float | None
    throttled: str
    own_pids: list[int] = field(default_factory=list)  # the job's, where it has several processes


@dataclass
class Manifest:
    """What only the process that started the job knows. It holds no secret and no folder."""

    command: str
    created: str
    started: float
    plan: Plan
    ending: Ending
    versions: dict[str, str]
    gpu_problem: str | None = None  # why there are no readings
    readings: list[Reading] = field(default_factory=list)
    format: int = FORMAT_VERSION
    files: dict[str, str] = field(default_factory=dict)  # a change of guard/orders.py for each
    constructed: str | None = None  # how, if this is not a recording of a real run
    hardware_tracing: bool = False  # nsys was allowed to trace CUDA in hardware
    rehearsed: list[int] | None = None  # all the ranks that --rehearse named

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self)), encoding="utf-8")


def read_manifest(path: Path, kind: type[_Kind], newest_format: int) -> _Kind:
    """Of a run folder or a watch folder. An OSError is left to the caller."""
    try:
        document = json.loads(limits.read_small_file(path, limits.RUN_FILE_BYTES, "a manifest"))
        if (version := document["format"]) > newest_format:
            raise InputError(
                f"{path.parent}: recorded by a newer fp4audit (format {version}; this one reads "
                f"up to {newest_format}). Upgrade fp4audit."
            )
        return msgspec.convert(document, kind, str_keys=True)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from error


def decode_event(line: bytes) -> Event:
    """One line of a process's record. Raises ValueError if it is damaged."""
    try:
        return _DECODERS[line[: line.find(b",")]].decode(line)
    except (KeyError, msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        fields = json.loads(line)  # several times slower, but a loss may be NaN
        return msgspec.convert(fields, EVENTS[fields["event"]], str_keys=True)
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError(error) from error


def is_run_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def holds_runs(path: Path) -> bool:
    """A run folder, or the folder of a rehearsal's."""
    inside = list(path.iterdir()) if path.is_dir() else []
    return is_run_folder(path) or (bool(inside) and all(map(is_run_folder, inside)))
