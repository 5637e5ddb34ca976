"""Starts a job with the probe in it, relays its output, and sees to it that it ends."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fp4audit.probe
from fp4audit.capture import nsys
from fp4audit.capture.last_words import read_ending
from fp4audit.capture.processes import JobProcesses, pid_is_alive, wait_until
from fp4audit.capture.progress import Progress
from fp4audit.capture.run_folder import JOB_LOG, NSYS_EXPORT, PROFILER_LOG, Ending
from fp4audit.errors import InputError
from fp4audit.probe.events import PLAN_VARIABLE, Plan
from fp4audit.wording import Say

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


def run_job(
    command: list[str], plan: Plan, nsys_path: Path | None, timeout_s: float, say: Say
) -> Ending:
    folder = Path(plan.folder)
    (folder / JOB_LOG).touch()
    profiler = nsys.profile_command(nsys_path, folder / Path(NSYS_EXPORT).stem) if nsys_path else []
    with (
        _interruptions() as interrupted,
        (folder / PROFILER_LOG).open("wb") as profiler_log,
        (folder / JOB_LOG).open("rb") as output,
    ):
        root = _start([*profiler, *_REDIRECT, str(folder / JOB_LOG), *command], plan, profiler_log)
        processes = JobProcesses(root.pid, plan.encode())
        progress, deadline = Progress(plan, say), time.monotonic() + timeout_s

        def look() -> str | None:
            _relay(output)
            # Listing all processes is slow enough to disturb the measured steps.
            if progress.update() and not progress.is_measuring:
                processes.note_descendants()
            is_late = time.monotonic() > deadline
            return "interrupted" if interrupted else "timeout" if is_late else None

        try:
            reason = _watch(root, progress, look)
            if reason in ("timeout", "interrupted"):
                say("stopping the job and keeping what was captured")
                # On SIGINT Python prints where it was, and the probe writes what it has.
                processes.end(signal.SIGINT, _SIGNAL_GRACE_S)
            elif reason == "finished" and not wait_until(lambda: root.poll() is not None, 0.5):
                # What a wrapper would run after training is not part of the audit.
                processes.end(signal.SIGTERM, _SIGNAL_GRACE_S)
            wait_until(lambda: root.poll() is not None or len(interrupted) > 1, _REPORT_GRACE_S)
            exit_code = root.poll()
        finally:
            processes.end(signal.SIGTERM, _SIGNAL_GRACE_S, with_profiler=True)
            root.wait()
            _relay(output)
    return read_ending(folder, reason, exit_code)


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
    root: "subprocess.Popen[bytes]", progress: Progress, look: Callable[[], str | None]
) -> str:
    """`look` is called at each turn, and gives a reason to stop, if there is one."""
    finished_at = None
    while True:
        has_exited, reason = root.poll() is not None, look()
        if progress.is_finished:
            finished_at = finished_at or time.monotonic()
            is_over = has_exited or not any(map(pid_is_alive, progress.trainers))
            if is_over or reason == "interrupted" or time.monotonic() > finished_at + _EXIT_GRACE_S:
                return "finished"
        elif reason := "exited" if has_exited else reason:
            return reason
        time.sleep(_POLL_S)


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
