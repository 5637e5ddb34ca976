"""Starts a job with the probe in it, relays its output, and sees to it that it ends."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import fp4audit.probe
from fp4audit.audit.from_probe import training_processes
from fp4audit.capture import nsys
from fp4audit.capture.processes import JobProcesses, pid_is_alive, wait_until
from fp4audit.errors import InputError
from fp4audit.probe.protocol import PLAN_VARIABLE, RECORD_SUFFIX, Plan
from fp4audit.readers.probe_record import ProcessRecord, read_records

JOB_LOG, PROFILER_LOG, TRACE_STEM = "job.log", "nsys.log", "trace"
_POLL_S = 0.05
_SIGNAL_GRACE_S = 5
# Time for a job that was told to exit to finish what it is saving.
_EXIT_GRACE_S = 60
_REPORT_GRACE_S = 120
# NVTE_DEBUG_LEVEL=2 would synchronize under FP8 attention. No release reads NVTE_LOG_LEVEL.
_LOGGING = {
    "NVTE_DEBUG": "1",
    "NVTE_DEBUG_LEVEL": "1",
    "NVTE_LOG_LEVEL": "1",
    "PYTHONUNBUFFERED": "1",
}
# Keeps the job's output apart from nsys's. The command is passed as arguments, never parsed.
_REDIRECT = ("/bin/sh", "-c", 'log=$1; shift; exec "$@" >>"$log" 2>&1', "fp4audit")


@dataclass(frozen=True)
class Ending:
    reason: str  # finished (the probe ended it), exited, timeout or interrupted
    exit_code: int | None = None


def run_job(
    command: list[str],
    plan: Plan,
    nsys_path: Path | None,
    timeout_s: float,
    say: Callable[[str], None],
) -> Ending:
    folder = Path(plan.folder)
    (folder / JOB_LOG).touch()
    profiler = nsys.profile_command(nsys_path, folder / TRACE_STEM) if nsys_path else []
    with (
        _interruptions() as interrupted,
        (folder / PROFILER_LOG).open("wb") as profiler_log,
        (folder / JOB_LOG).open("rb") as output,
    ):
        root = _start([*profiler, *_REDIRECT, str(folder / JOB_LOG), *command], plan, profiler_log)
        processes = JobProcesses(root.pid, plan.encode())
        try:
            reason = _watch(root, processes, plan, timeout_s, interrupted, output, say)
            if reason in ("timeout", "interrupted"):
                say("stopping the job and keeping what was captured")
                # On SIGINT Python prints where it was, and the probe writes what it has.
                processes.end(signal.SIGINT, _SIGNAL_GRACE_S)
            elif reason == "finished" and not wait_until(lambda: root.poll() is not None, 0.5):
                # What a wrapper would run after training is not part of the audit.
                processes.end(signal.SIGTERM, _SIGNAL_GRACE_S)
            wait_until(lambda: root.poll() is not None or len(interrupted) > 1, _REPORT_GRACE_S)
            return Ending(reason, root.poll())
        finally:
            processes.end(signal.SIGTERM, _SIGNAL_GRACE_S, with_profiler=True)
            root.wait()
            _relay(output)


def _start(command: list[str], plan: Plan, log: BinaryIO) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            command,
            env=_environment(plan),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"{command[0]} cannot be started: {error.strerror}") from error


def _watch(
    root: "subprocess.Popen[bytes]",
    processes: JobProcesses,
    plan: Plan,
    timeout_s: float,
    interrupted: list[int],
    output: BinaryIO,
    say: Callable[[str], None],
) -> str:
    deadline = time.monotonic() + timeout_s
    progress = _Progress(plan, say)
    finished_at = None
    while True:
        has_exited = root.poll() is not None
        _relay(output)
        # Listing all processes is slow enough to disturb the measured steps.
        if progress.update() and not progress.is_measuring:
            processes.note_descendants()
        if progress.trainers and all(record.finished for record in progress.trainers):
            finished_at = finished_at or time.monotonic()
            is_gone = not any(pid_is_alive(record.pid) for record in progress.trainers)
            if (
                is_gone
                or has_exited
                or interrupted
                or time.monotonic() > finished_at + _EXIT_GRACE_S
            ):
                return "finished"
        elif has_exited:
            return "exited"
        elif interrupted:
            return "interrupted"
        elif time.monotonic() > deadline:
            return "timeout"
        time.sleep(_POLL_S)


class _Progress:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self.trainers: list[ProcessRecord] = []
        self._plan = plan
        self._say = say
        self._size = 0
        self._step = 0

    @property
    def is_measuring(self) -> bool:
        return self._plan.warmup <= self._step < self._plan.last_traced_step

    def update(self) -> bool:
        """Read the records again if they have grown, and tell of each new step."""
        folder = Path(self._plan.folder)
        size = sum(path.stat().st_size for path in folder.glob(f"*{RECORD_SUFFIX}"))
        if size == self._size:
            return False
        self._size = size
        self.trainers = [
            record for record in training_processes(read_records(folder)) if record.steps
        ]
        step = min((record.step_count for record in self.trainers), default=0)
        if step and step != self._step:
            self._step = step
            self._say(f"step {step} of {self._plan.total_steps} ({self._plan.phase(step)})")
        return True


def _environment(plan: Plan) -> dict[str, str]:
    boot = Path(fp4audit.probe.__file__).parent / "boot"
    python_path = os.pathsep.join(filter(None, (str(boot), os.environ.get("PYTHONPATH"))))
    return (
        _LOGGING
        | os.environ
        | nsys.ENVIRONMENT
        | {"PYTHONPATH": python_path, PLAN_VARIABLE: plan.encode()}
    )


def _relay(output: BinaryIO) -> None:
    if chunk := output.read():
        with suppress(BrokenPipeError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Collects the signals that would end this process, so that the job can be ended first."""
    received: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = [signal.signal(each, lambda number, _: received.append(number)) for each in signals]
    try:
        yield received
    finally:
        for each, handler in zip(signals, previous, strict=True):
            signal.signal(each, handler)
