"""Finds and ends a job's processes, also those that left its process tree."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import psutil

from fp4audit.capture.polling import wait_until
from fp4audit.probe.plan import PLAN_VARIABLE

# Holds the plan for the profiler and the shell, which hands it to the job under its real name.
OUTER_VARIABLE = "FP4AUDIT_RUN"
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "busybox", "make", "gmake"}


class JobProcesses:
    """Tracks a job: what its shell started or what inherited the plan, and the profiler."""

    def __init__(self, root_pid: int, plan: str, *, is_supervised: bool) -> None:
        self._shell: psutil.Process | None = None
        self._root = psutil.Process(root_pid)
        self._plan = plan
        self._job: set[psutil.Process] = set()
        self._around = {self._root}
        # It must answer the job's calls to the last, and then ends by itself.
        self._supervisor = {self._root} if is_supervised else set()

    def note_shell(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._shell = self._shell or psutil.Process(pid)

    @contextmanager
    def holding_shell(self) -> Iterator[None]:
        """Pauses the shell. nsys leaves with it, and later exits look for nsys for seconds."""
        shell = [self._shell] if self._shell else []
        send(shell, SIGSTOP)
        try:
            yield
        finally:
            send(shell, SIGCONT)

    def note_descendants(self) -> None:
        """Remembers the process tree: one that renames itself hides the plan in its environment."""
        with suppress(psutil.Error):
            self._around.update(self._root.children(recursive=True))
        with suppress(psutil.Error):
            self._job.update(self._shell.children(recursive=True) if self._shell else [])

    def running(self, *, with_profiler: bool = False) -> list[psutil.Process]:
        """The living processes, the oldest first, so that a parent comes before its children."""
        self.note_descendants()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                environment = process.environ()
                if environment.get(PLAN_VARIABLE) == self._plan:
                    self._job.add(process)
                elif environment.get(OUTER_VARIABLE) == self._plan:
                    self._around.add(process)
        found = self._job | self._around if with_profiler else self._job
        return sorted(
            filter(is_alive, found - self._supervisor), key=lambda p: (p.create_time(), p.pid)
        )

    def launchers(self, trainers: Collection[int]) -> list[psutil.Process]:
        """The processes that wait for the training to end, and might take it for finished."""
        running = self.running()
        workers = [p for p in running if p.pid in trainers]
        # A data loader's workers are forks of the process that trains.
        workers = workers or [p for p in running if has_torch(p) and not is_fork(p)] or running
        above = {ancestor.pid for worker in workers for ancestor in ancestors(worker)}
        return [p for p in running if p.pid in above and p.pid not in trainers]

    def work_done(self) -> float:
        """A measure of the job's work: seconds of CPU time plus megabytes written."""
        work = 0.0
        for process in self.running(with_profiler=True):
            with suppress(psutil.Error, AttributeError, ValueError):  # not every kernel counts I/O
                work += sum(process.cpu_times()[:4])
                work += process.io_counters().write_chars / 1e6
        return work

    def end(self, signal: int, grace_s: float, *, with_profiler: bool = False) -> None:
        """Send a signal, and kill what has not ended after the grace period."""
        processes = self.running(with_profiler=with_profiler)
        send(processes, signal)
        if processes:
            wait_until(lambda: not any(map(is_alive, processes)), grace_s)
            survivors = self.running(with_profiler=with_profiler)
            send(survivors, SIGKILL)
            wait_until(lambda: not any(map(is_alive, survivors)), grace_s)


def ancestors(process: psutil.Process) -> list[psutil.Process]:
    """A process's ancestors, the nearest first."""
    with suppress(psutil.Error):
        return process.parents()
    return []


def command_of(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def is_fork(process: psutil.Process) -> bool:
    return any(command_of(parent) == command_of(process) for parent in ancestors(process)[:1])


def is_shell(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return Path(process.exe()).name in _SHELLS
    return False


def has_torch(process: psutil.Process) -> bool:
    with suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def pid_is_alive(pid: int) -> bool:
    try:
        return is_alive(psutil.Process(pid))
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], signal: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
