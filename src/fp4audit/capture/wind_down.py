"""Ends a job so that nothing which launched it goes on, and no save that is to last is cut off.

Launchers are killed before the training ends. Whatever exit code they were shown, `train; rm`
would go on, and torchrun would report a failure or start its ranks again.
"""

import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from fp4audit.capture.file_names import shareable_name
from fp4audit.capture.polling import wait_until
from fp4audit.capture.processes import (
    JobProcesses,
    ancestors,
    command_of,
    is_alive,
    is_shell,
    pid_is_alive,
    send,
)
from fp4audit.capture.progress import Progress
from fp4audit.capture.redaction import shareable_command
from fp4audit.wording import Say, some

# Each counts from the last time that a file grew.
_SAVE_GRACE_S, _UNWIND_GRACE_S, _OTHER_NODES_GRACE_S = 30, 15, 130
_SIGNAL_GRACE_S = 5
_LONGEST_SAVE_S = 600
_NODES_HALT_S = 2
_JUST_WRITTEN_S = 2
_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|\.(pth?|safetensors|distcp|bin|pkl|npz|tar|tmp|partial)$|(step|iter)[-_]\d+"
)
_LOG = re.compile(r"\.(log|out|err|txt|jsonl|csv|wandb)$|tfevents")
_NO_SAVE = re.compile(r"^/(dev|proc|sys)/|/nsight[-_]systems|\.lock$")


class WindDown:
    """`keep_waiting` is called at each turn of a wait, and is false once the user wants no more."""

    def __init__(
        self,
        processes: JobProcesses,
        progress: Progress,
        keep_waiting: Callable[[], bool],
        say: Say,
    ) -> None:
        self.cut_off: list[str] = []
        self.left_running: list[str] = []
        self._processes, self._progress = processes, progress
        self._keep_waiting, self._say = keep_waiting, say
        self._folder = Path(progress.plan.folder)
        self._lasting: set[str] | None = None
        self._given_up: set[str] = set()
        self._started = time.time() - _JUST_WRITTEN_S

    def note_lasting_files(self) -> None:
        """What is open by the first step is a log or a database, unless it is named like a save.

        The job waits there for this, or a save that began a moment later could be taken for one.
        """
        if self._lasting is None and self._progress.trainers:
            self._lasting = {p for p in self._open_files() if not _CHECKPOINT.search(Path(p).name)}
            self._permit("may-go-on")

    def unwind(self) -> None:
        """Take a job that has finished its steps through its own clean-up. See probe/ending.py."""
        trainers = set(self._progress.trainers)
        launchers = self._processes.launchers(trainers)
        # In case a rank dies as it unwinds. Other launchers may serve a store or a pipe.
        send(filter(is_shell, launchers), signal.SIGSTOP)
        self._wait(self._open_saves, _SAVE_GRACE_S)
        self._permit("may-unwind")

        def short_of(stage: str, what: str) -> Callable[[], list[str]]:
            return lambda: [what] if any(map(pid_is_alive, trainers - announced(stage))) else []

        announced = self._progress.announced
        self._wait(short_of("unwound", "the job's own clean-up"), _UNWIND_GRACE_S)
        if trainers <= announced("unwound"):
            self._wait(short_of("waiting", "the other nodes"), _OTHER_NODES_GRACE_S)
        if launchers and announced("met-nodes"):
            # Every node halts its torchrun before any is killed, so that none misses the store.
            send(launchers, signal.SIGSTOP)
            time.sleep(_NODES_HALT_S)
        self._wait_for_saves(trainers)
        _kill([*launchers, *self._processes.launchers(trainers)])

    def release(self) -> None:
        """Let the unwound processes exit. One that hangs now, as NCCL may, has nothing to save."""
        self._permit("may-exit")
        trainers = [p for p in self._processes.running() if p.pid in self._progress.trainers]
        leaving = [p for p in trainers if p.pid in self._progress.announced("unwound")]
        wait_until(lambda: not any(map(is_alive, leaving)), _SIGNAL_GRACE_S)
        _kill(trainers)
        self._end_the_rest()

    def stop(self) -> None:
        """End a job that has not finished its steps."""
        launchers = self._processes.launchers(self._progress.multiplying)
        _kill([p for p in self._processes.running() if p in launchers or _waits_in_shell(p)])
        self.cut_off += self._open_saves()
        self.cut_off += _names(self._savers(self._progress.multiplying))
        # On SIGINT Python prints where it was, and the probe writes what it has.
        send(running := self._processes.running(), signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, running)), _SIGNAL_GRACE_S)
        self.cut_off += self._open_saves()
        self._processes.end(signal.SIGKILL, _SIGNAL_GRACE_S)

    def tidy(self) -> None:
        """After a job that ended by itself."""
        self._wait_for_saves(set(self._progress.trainers))
        self._end_the_rest()

    def _permit(self, stage: str) -> None:
        with suppress(OSError):
            (self._folder / stage).touch()

    def _wait_for_saves(self, trainers: set[int]) -> None:
        savers = self._savers(trainers)
        self._wait(
            lambda: self._open_saves() + _names(list(filter(is_alive, savers))), _SAVE_GRACE_S
        )

    def _end_the_rest(self) -> None:
        rest = self._processes.running()
        wait_until(lambda: not any(map(is_alive, rest)), 0.5)  # such as tee, whose input has ended
        rest = self._processes.running()
        self.left_running = [name for name in _names(rest) if name not in self.cut_off]
        _kill(list(filter(_waits_in_shell, rest)))
        self._processes.end(signal.SIGTERM, _SIGNAL_GRACE_S)

    def _wait(self, unfinished: Callable[[], list[str]], grace_s: float) -> None:
        began = grew = time.monotonic()
        changes: dict[str, float] = {}
        has_told = False
        while names := [name for name in unfinished() if name not in self._given_up]:
            now, (earlier, changes) = time.monotonic(), (changes, self._open_files())
            grew = grew if changes == earlier else now
            if not self._keep_waiting() or now > min(grew + grace_s, began + _LONGEST_SAVE_S):
                self._given_up.update(names)
                self.cut_off += names
            elif now > began + 3 and not has_told:
                has_told = True
                self._say(f"waiting for {some(names)}; Ctrl-C ends the wait")
            time.sleep(0.05)

    def _open_files(self) -> dict[str, float]:
        """When each file last changed that the job has open for writing, other than logs."""
        times: dict[str, float] = {}
        for process in [] if self._progress.plan.protected else self._processes.running():
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    is_log = _LOG.search(file.path) or file.path in (self._lasting or ())
                    is_own = Path(file.path).is_relative_to(self._folder)
                    if file.mode != "r" and not (is_log or is_own or _NO_SAVE.search(file.path)):
                        times[file.path] = Path(file.path).stat().st_mtime
        # A data set may be open for updating too.
        return {path: at for path, at in times.items() if at > self._started}

    def _open_saves(self) -> list[str]:
        times = {shareable_name(path): at for path, at in self._open_files().items()}
        lately = time.time() - _JUST_WRITTEN_S
        return [name for name, at in times.items() if at > lately or _CHECKPOINT.search(name)]

    def _savers(self, trainers: set[int]) -> list[psutil.Process]:
        """What the training started once it was under way. Services start before it."""
        first_step_at = self._progress.first_step_at
        if first_step_at is None or self._progress.plan.protected:
            return []
        others = [p for p in self._processes.running() if p.pid not in trainers]
        return [
            process
            for process in others
            if _started_at(process) > first_step_at
            and not any(parent in others for parent in ancestors(process)[:1])
            and not re.search("compile_worker|multiprocessing.(res|fork)", str(command_of(process)))
            and not _is_data_worker(process)
        ]


def _started_at(process: psutil.Process) -> float:
    # The boot time that psutil adds is rounded to a second.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    return time.time() - age


def _is_data_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() in ("pt_data_worker", "torch_shm_manag", "torch_shm_manager")
    return False


def _waits_in_shell(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return is_shell(process) and bool(process.children())
    return False


def _kill(processes: list[psutil.Process]) -> None:
    send(processes, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)), _SIGNAL_GRACE_S)


def _names(processes: list[psutil.Process]) -> list[str]:
    commands = filter(None, map(command_of, processes))
    return [f"`{shareable_command(command)[:60]}`" for command in commands]
