"""Starts a job with the probe in it, relays its output, and sees to it that it ends."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fp4audit.capture import nsys
from fp4audit.capture.command import path_with_probe
from fp4audit.capture.dead_ends import DeadEnds
from fp4audit.capture.file_names import shareable_changes
from fp4audit.capture.last_words import hidden_failure, read_ending
from fp4audit.capture.meeting import Meeting
from fp4audit.capture.polling import wait_until
from fp4audit.capture.processes import OUTER_VARIABLE, JobProcesses, pid_is_alive
from fp4audit.capture.progress import Progress
from fp4audit.capture.protection import Protection
from fp4audit.capture.redaction import shareable_command, without_paths
from fp4audit.capture.run_folder import (
    ABANDONED,
    CALLED_OFF,
    JOB_LOG,
    NSYS_EXPORT,
    NSYS_REPORT,
    PROFILER_LOG,
    REFUSED,
    UNGUARDED,
    Ending,
)
from fp4audit.capture.wind_down import WindDown
from fp4audit.errors import InputError
from fp4audit.guard.orders import inherited_sockets
from fp4audit.probe.folders import ALONE_MARKER, DIVERTED
from fp4audit.probe.plan import PLAN_VARIABLE, Plan
from fp4audit.wording import Say

_POLL_S = 0.05
_SIGNAL_GRACE_S, _SIGNALLING_S = 5, 1
# How long the profiler may neither compute nor write before it counts as hanging.
_PROFILER_IDLE_S = 120
_PROFILER_STARTS = 3
# NVTE_DEBUG_LEVEL=2 would synchronize under FP8 attention. No release reads NVTE_LOG_LEVEL.
_LOGGING = {
    "NVTE_DEBUG": "1",
    "NVTE_DEBUG_LEVEL": "1",
    "NVTE_LOG_LEVEL": "1",
    "PYTHONUNBUFFERED": "1",
}
_SHELL_PID, _EXIT_CODE = "shell.pid", "job.exit"
# Keeps the job's output and exit code apart from nsys's. The command is never parsed.
_SHELL = f"""trap : INT TERM; umask "$1"; shift; echo $$ >"$0/{_SHELL_PID}"
(export {PLAN_VARIABLE}="${OUTER_VARIABLE}"; exec "$@" >>"$0/{JOB_LOG}" 2>&1)
echo $? >"$0/{_EXIT_CODE}"; exit 0"""


def run_job(
    command: list[str],
    progress: Progress,
    profiler: list[str],
    timeout_s: float,
    has_gpu: bool,
    say: Say,
    protection: Protection | None,
    meeting: Meeting | None,
) -> tuple[Ending, dict[str, str]]:
    """How the job ended, and what it tried to change. It runs under `profiler`, if there is one."""
    plan, folder = progress.plan, Path(progress.plan.folder)
    for name in (JOB_LOG, f"{os.getpid()}.supervising"):
        (folder / name).touch()
    with (
        _interruptions() as interrupted,
        (folder / PROFILER_LOG).open("wb") as profiler_log,
        (folder / JOB_LOG).open("rb") as output,
    ):
        shell_command = ["/bin/sh", "-c", _SHELL, plan.folder, _umask(), *command]
        deadline = time.monotonic() + timeout_s

        def root_code() -> int | None:
            """Of the profiler, or without one of the shell."""
            code = protection.exit_code() if protection else None
            return root.poll() if code is None else code

        def has_begun() -> bool:
            return (folder / _SHELL_PID).exists()

        # nsys now and then fails as it starts. Nothing of the job has run by then.
        for retries in reversed(range(_PROFILER_STARTS if profiler else 1)):
            root = _start([*profiler, *shell_command], plan, profiler_log, protection)
            processes = JobProcesses(root.pid, plan.encode(), is_supervised=bool(protection))
            wait_until(
                lambda: has_begun() or root_code() is not None or bool(interrupted), timeout_s
            )
            if has_begun() or not (retries and root_code()):
                break
            processes.end(signal.SIGKILL, _SIGNAL_GRACE_S, with_profiler=True)
            _wait_for_exit(root)
            if has_begun():
                break
        dead_ends = DeadEnds(processes, progress, timeout_s, has_gpu)

        def look() -> str | None:
            if shell := _number_in(folder / _SHELL_PID):
                processes.note_shell(shell)
            # nsys may end before the job does.
            has_exited = not pid_is_alive(shell) if shell else root_code() is not None
            _relay(output)
            # Listing all processes is slow enough to disturb the timed steps.
            if progress.update() and not progress.is_measuring:
                processes.note_descendants()
            wind_down.note_lasting_files()
            if protection and root.poll():
                return UNGUARDED
            if progress.is_over:
                return "finished"
            # A scheduler signals every process, and may reach the job before us.
            if has_exited and _number_in(folder / _EXIT_CODE) in (None, 128 + signal.SIGTERM):
                wait_until(lambda: bool(interrupted), _SIGNALLING_S)
            if interrupted:
                return "interrupted"
            if has_exited:
                is_left = any(map(pid_is_alive, progress.multiplying))
                return ABANDONED if is_left and _number_in(folder / _EXIT_CODE) == 0 else "exited"
            if meeting and meeting.is_called_off() and not (folder / ALONE_MARKER).exists():
                return CALLED_OFF
            return "timeout" if time.monotonic() > deadline else dead_ends.reason()

        def keep_waiting() -> bool:
            _relay(output)
            progress.update()
            return not interrupted

        wind_down = WindDown(processes, progress, keep_waiting, say)
        try:
            while not (reason := look()):
                time.sleep(_POLL_S)
            ended_at = time.time()
            has_failed = _number_in(folder / _EXIT_CODE) != 0 or hidden_failure(progress)
            if meeting and reason != "finished" and (reason != "exited" or has_failed):
                meeting.call_off()
                if reason == "interrupted":
                    meeting.hurry()
            if reason == "finished":
                with processes.holding_shell():
                    wind_down.unwind()
                    # What libraries say of losing their launcher would alarm. The log has it.
                    _relay(output)
                    wind_down.release()
            else:
                if reason != "exited":
                    if reason != REFUSED:
                        say("stopping the job and keeping what was captured")
                    interrupted.clear()
                (wind_down.tidy if reason == "exited" else wind_down.stop)()
                _relay(output)
            interrupted.clear()
            profiler_failure = _wait_for_profiler(
                root_code, processes, lambda: bool(interrupted), say
            )
            if (folder / NSYS_REPORT).exists() and not profiler_failure:
                export = nsys.export_command(
                    profiler[0], folder / NSYS_REPORT, folder / NSYS_EXPORT
                )
                exporter = _start(export, plan, profiler_log, None)
                profiler_failure = _wait_for_profiler(
                    exporter.poll, processes, lambda: bool(interrupted), say
                )
        except BaseException:
            wind_down.stop()
            raise
        finally:
            processes.end(signal.SIGTERM, _SIGNAL_GRACE_S, with_profiler=True)
            _wait_for_exit(root)
            shutil.rmtree(folder / DIVERTED, ignore_errors=True)  # a run folder may be kept
    exit_code = _number_in(folder / _EXIT_CODE)
    if exit_code is None and not profiler:  # the job has killed its whole process group
        exit_code = root_code()
    if reason == "finished" and not progress.is_finished:  # a rank ended by itself
        reason, exit_code = "exited", 0
    ending = read_ending(folder, reason, exit_code, command, bool(profiler and profiler_failure))
    if reason == "exited" and (failure := hidden_failure(progress)):
        ending.hidden_failure = without_paths(failure, command)
    ending.time = ended_at
    ending.profiler_failure = profiler_failure if profiler else None
    ending.unobserved = shareable_command(dead_ends.unobserved)[:100] or None
    ending.cut_off, ending.left_running = wind_down.cut_off, wind_down.left_running
    return ending, shareable_changes(protection.changes() if protection else progress.changes)


def _wait_for_profiler(
    exit_code: Callable[[], int | None],
    processes: JobProcesses,
    is_interrupted: Callable[[], bool],
    say: Say,
) -> str | None:
    """A large trace takes many minutes to export. Returns what went wrong, if anything did."""
    work, worked_at = None, time.monotonic()
    while not wait_until(
        lambda: exit_code() is not None or is_interrupted(), _PROFILER_IDLE_S / 12
    ):
        if work is None:
            say("waiting for nsys to write its trace; Ctrl-C gives it up")
        earlier, work = work, processes.work_done()
        if earlier is None or abs(work - earlier) > _PROFILER_IDLE_S / 1200:
            worked_at = time.monotonic()
        elif time.monotonic() > worked_at + _PROFILER_IDLE_S:
            return "hung as it wrote the trace"
    if (code := exit_code()) is None:
        return "was interrupted as it wrote the trace"
    return f"was ended by signal {-code}" if code < 0 else f"exited with {code}" if code else None


def _number_in(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return None


def _umask() -> str:
    """nsys clears it for what it starts."""
    os.umask(mask := os.umask(0o077))
    return f"{mask:04o}"


def _wait_for_exit(root: "subprocess.Popen[bytes]") -> None:
    """A supervisor kills what is left of the job once its input closes."""
    try:
        root.communicate(timeout=_SIGNAL_GRACE_S)
    except subprocess.TimeoutExpired:
        root.kill()
        root.wait()


def _start(
    command: list[str], plan: Plan, log: BinaryIO, protection: Protection | None
) -> "subprocess.Popen[bytes]":
    if protection:
        return protection.start(command, plan, _environment(plan), log)
    try:
        return subprocess.Popen(
            command,
            env=_environment(plan),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=inherited_sockets(),
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"{command[0]} cannot be started: {error.strerror}") from error


def _environment(plan: Plan) -> dict[str, str]:
    return (
        _LOGGING
        | os.environ
        | nsys.environment()
        | {"PYTHONPATH": path_with_probe(), OUTER_VARIABLE: plan.encode()}
    )


def _relay(output: BinaryIO) -> None:
    if chunk := output.read():
        with suppress(OSError, ValueError, AttributeError):  # a run outlives its standard error
            sys.stderr.buffer.write(chunk)
            sys.stderr.buffer.flush()


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Collects the signals that would end this process, so that the job can be ended first."""
    received: list[int] = []
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    previous = [signal.signal(each, lambda number, _: received.append(number)) for each in signals]
    try:
        yield received
    finally:
        for each, handler in zip(signals, previous, strict=True):
            signal.signal(each, handler)
