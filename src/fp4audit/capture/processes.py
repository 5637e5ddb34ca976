"""Finds and ends a job's processes, also those that left its process tree."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from signal import SIGKILL

import psutil

from fp4audit.probe.events import PLAN_VARIABLE


class JobProcesses:
    """The descendants of one process, and whatever else inherited the plan."""

    def __init__(self, root_pid: int, plan: str) -> None:
        self._root = psutil.Process(root_pid)
        self._plan = plan
        self._seen = {self._root}

    def note_descendants(self) -> None:
        """A process that renames itself loses the plan from its visible environment."""
        with suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))

    def running(self, *, with_profiler: bool) -> list[psutil.Process]:
        self.note_descendants()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(PLAN_VARIABLE) == self._plan:
                    self._seen.add(process)
        return [p for p in self._seen if _is_alive(p) and (with_profiler or not _is_profiler(p))]

    def end(self, signal: int, grace_s: float, *, with_profiler: bool = False) -> None:
        """Send a signal, and kill what has not ended after the grace period."""
        processes = self.running(with_profiler=with_profiler)
        _send(processes, signal)
        if processes:
            wait_until(lambda: not any(map(_is_alive, processes)), grace_s)
            survivors = self.running(with_profiler=with_profiler)
            _send(survivors, SIGKILL)
            wait_until(lambda: not any(map(_is_alive, survivors)), grace_s)


def wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def pid_is_alive(pid: int) -> bool:
    try:
        return _is_alive(psutil.Process(pid))
    except psutil.Error:
        return False


def _send(processes: Iterable[psutil.Process], signal: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_profiler(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name().startswith(("nsys", "QdstrmImporter"))
    return False
