"""Tells a job that will never give an audit from one that is slow to start."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from fp4audit.capture.processes import (
    JobProcesses,
    ancestors,
    command_of,
    has_torch,
    is_fork,
    pid_is_alive,
)
from fp4audit.capture.progress import Progress
from fp4audit.capture.run_folder import REFUSED, STALLED, STEPLESS, UNOBSERVED, UNRECORDED
from fp4audit.probe.folders import LOADED_MARKER

_LOOK_EVERY_S = 1
# Patience grows with --timeout: half a minute by default.
_SHARE_OF_TIMEOUT, _LEAST_PATIENCE_S = 1 / 60, 10
_MOST_MICROBATCHES = 2048
_IDLE_SHARE = 0.05  # of one core


class DeadEnds:
    def __init__(
        self, processes: JobProcesses, progress: Progress, timeout_s: float, has_gpu: bool
    ) -> None:
        self.unobserved: list[str] = []  # the command of a process with torch and without the probe
        self._processes, self._progress, self._has_gpu = processes, progress, has_gpu
        self._patience_s = max(timeout_s * _SHARE_OF_TIMEOUT, _LEAST_PATIENCE_S)
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        self._work: float | None = None
        self._worked_at, self._step = time.monotonic(), 0
        self._since: dict[object, float] = {}

    def reason(self) -> str | None:
        if self._lacks_step_function():
            return STEPLESS
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        if self._progress.announced("broken"):
            return UNRECORDED
        if self._progress.refusal:
            return REFUSED
        if self._progress.is_rehearsal and self._is_stalled():
            return STALLED
        if self._progress.trainers:
            self.unobserved = []
            return None
        return UNOBSERVED if self._is_unobserved() else STEPLESS if self._is_stepless() else None

    def _has_lasted(self, what: object, seconds: float) -> bool:
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds

    def _is_stalled(self) -> bool:
        """Whether a lone rank only polls, as if waiting for a peer or for a peer's file."""
        now = time.monotonic()
        if now < self._worked_at + self._patience_s:
            return False
        work = self._processes.work_done()
        is_idle = self._work is not None and abs(work - self._work) < _IDLE_SHARE * self._patience_s
        has_stepped = self._step != self._progress.step
        self._work, self._worked_at, self._step = work, now, self._progress.step
        return is_idle and not has_stepped

    def _is_unobserved(self) -> bool:
        with_torch = [p for p in self._processes.running() if has_torch(p) and not is_fork(p)]
        observed = set(filter(self._has_probe, with_torch))
        self.unobserved = [] if self._progress.multiplying else self.unobserved
        for process in (each for each in with_torch if each not in observed):
            with suppress(psutil.Error, OSError):
                is_rank = "LOCAL_RANK" in process.environ()
                is_helper = not is_rank and not observed.isdisjoint(ancestors(process))
                if "compile_worker" in " ".join(command := command_of(process)):
                    continue
                if not is_helper:
                    self.unobserved = command
                if _has_run_backward_on_gpu(process):
                    self.unobserved = command
                    return True
                # Without a GPU there is no such sign, and no pass that stopping could spoil.
                if not (self._has_gpu or is_helper) and self._has_lasted(process, self._patience_s):
                    return True
        return False

    def _has_probe(self, process: psutil.Process) -> bool:
        marker = str(Path(self._progress.plan.folder, LOADED_MARKER).resolve())
        with suppress(psutil.Error):
            is_open = any(file.path == marker for file in process.open_files())
            return is_open or process.pid in self._progress.multiplying
        return True  # it has ended, or is not ours to look at

    def _lacks_step_function(self) -> bool:
        """Whether every process that has run a GEMM has looked for --step-on's function in vain."""
        progress = self._progress
        all_blind = progress.multiplying <= progress.blind_to_steps
        return bool(progress.multiplying) and all_blind and not progress.trainers

    def _is_stepless(self) -> bool:
        plan = self._progress.plan
        for file in Path(plan.folder).glob("*.stepless"):
            if not pid_is_alive(int(file.stem)):
                continue
            with suppress(ValueError):  # it is being written
                busy_s, backward_passes, has_optimizer = map(int, file.read_text().split())
                if backward_passes > _MOST_MICROBATCHES and busy_s > self._patience_s:
                    return True
                # With an optimizer, this is an evaluation or a rollout before training.
                if not (backward_passes or has_optimizer) and busy_s > 2 * self._patience_s:
                    return True
        return False


def _has_run_backward_on_gpu(process: psutil.Process) -> bool:
    names = Path(f"/proc/{process.pid}/task").glob("*/comm")
    return any(name.read_text().startswith("pt_autograd") for name in names)
