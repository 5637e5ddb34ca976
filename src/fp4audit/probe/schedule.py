"""Takes a process through the phases of an audit, calls the instruments, and ends it."""

import atexit
import os
import sys
import time
from contextlib import suppress
from typing import Any

import torch

from . import ending
from .boundaries import is_capturing
from .events import MEASURED, Finished, Plan, Restart, Rewind, Step, label
from .hooks import Hooks
from .instrument import FINISHED, Instrument
from .profilers import Profiler
from .record import Record
from .stepless import Stepless

# A job that captures graphs all the time must still come to an end.
_MOST_REWINDS = 3


class Schedule:
    def __init__(self, plan: Plan, record: Record, hooks: Hooks, profiler: Profiler) -> None:
        self.instruments: list[Instrument] = []
        self.tracing = True
        self._plan, self._record, self._hooks, self._profiler = plan, record, hooks, profiler
        self._count = 0  # finished steps since the count last began
        self._steps = 0  # finished steps in all
        self._rewinds = 0
        self._begun = False
        self._ended = False
        self._stepless = Stepless(record)
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def steps_left(self) -> int:
        return self._plan.total_steps - self._count

    def is_tracing(self) -> bool:
        """Whether GEMMs are being recorded. The first one to ask starts the recording."""
        if not self._begun:
            self._begun = True
            if torch.utils.data.get_worker_info() is not None:
                self._hooks.enabled = self.tracing = False
            else:
                atexit.register(self._hooks.guarded, self._at_exit)
                self._profiler.on_first_gemm()
                self._tell("begin")
        if self.tracing and not self._count:
            self._stepless.note_gemm()
        return self.tracing

    def before_update(self, optimizer: Any = None) -> None:
        if not (self._ended or is_capturing()):
            self._tell("before_update", self._count + 1, optimizer)

    def end_step(self) -> None:
        if self._ended:
            ending.end_at_once(self._record)
        self._count += 1
        self._steps += 1
        tracing = self.is_tracing()
        phase, following = map(self._plan.phase, (self._count, self._count + 1))
        self._tell("end_step", self._steps, following)
        self._record.write(Step(self._steps, self._count, phase, time.time()))
        if is_first := self._count == 1:
            self._record.announce("stepping")
            self._tell("write")
        if self._steps == 1:
            self._profiler.on_first_step()
        if tracing:
            self._profiler.push(label("step", self._steps))
            self._profiler.pop()
        if self._count == self._plan.last_traced_step and tracing:
            self._hooks.guarded(self._end_tracing)
        if self._count == self._plan.total_steps:
            self._ended = True
            self._hooks.guarded(self._finish)
            ending.end_job(self._record)
        if following != phase or is_first:
            self._tell("enter", following)

    def restart(self) -> None:
        """The steps so far were none."""
        if self._count and self.tracing:
            self._record.write(Restart(self._steps))
            self._count = 0

    def rewind(self) -> None:
        """The running step does work that later ones will not. Make it the last of warm-up."""
        if self._plan.phase(self._count + 1) == MEASURED and self._rewinds < _MOST_REWINDS:
            self._rewinds += 1
            self._record.write(Rewind(self._steps))
            self._count = self._plan.warmup - 1

    def _tell(self, moment: str, *arguments: Any) -> None:
        for instrument in self.instruments:
            self._hooks.guarded(getattr(instrument, moment), *arguments)

    def _end_tracing(self) -> None:
        self.tracing = False
        _synchronize()
        self._tell("write")
        # The first process to stop nsys stops it for all.
        self._record.meet_peers("measured")
        self._profiler.stop()
        self._record.meet_peers("untraced")

    def _finish(self) -> None:
        _synchronize()
        self._tell("write")
        self._tell("enter", FINISHED)
        self._record.write(Finished())
        self._record.meet_peers("finished")

    def _at_exit(self) -> None:
        """Keep what a job that ends by itself has shown so far."""
        if self._ended:
            return
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            _synchronize()
            if self._plan.profiler == "torch":
                self._profiler.stop()
        self._tell("write")
        if not self.tracing and not hasattr(sys, "last_value"):
            self._tell("enter", FINISHED)

    def _after_fork(self) -> None:
        # A child of a training process is a worker. One forked before any GEMM may be a rank.
        if self._begun:
            self._hooks.enabled = False


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
