"""Takes a process through its windows, and tells their instruments what the job does."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from . import ending, events
from .boundaries import is_capturing
from .hooks import Hooks
from .instrument import Instrument, Step, Window
from .instruments.process import on_jobs_gpu
from .labels import label
from .other_ranks import pausing_together, world
from .profilers import Profiler
from .record import Record

# A job that captures graphs all the time must still come to an end.
_MOST_REWINDS = 3
_BETWEEN = Window(events.UNTRACED, 0, [])


class Schedule:
    def __init__(self, record: Record, hooks: Hooks, profiler: Profiler) -> None:
        self.window = _BETWEEN
        self.count = 0  # finished steps since the count last began
        # For a job that ends by itself, without an error, after its first window.
        self.on_early_end: Callable[[], None] = lambda: None
        # Asked as each step ends: whether it is only to be counted, and its window to open again.
        self.lets_step_pass: Callable[[], bool] = lambda: False
        self._record, self._guarded, self._profiler = record, hooks.guarded, profiler
        self._windows: Iterator[Window] = iter(())
        self._opened = 0  # windows so far
        self._opened_after = 0  # the count, as the latest one opened
        self._steps = 0  # finished steps in all
        self._rewinds = 0
        self._has_begun = self._is_endless = False
        self._early: Sequence[Instrument] | None = None  # empty once they have had their step
        os.register_at_fork(after_in_child=self._after_fork)

    def run(self, windows: Iterator[Window], *, is_endless: bool = False) -> None:
        """Open the first window. Each other is asked for as one closes, and then the job ends.

        An endless run never ends the job, and does no work as that exits.
        """
        self._windows, self._is_endless = windows, is_endless
        self._open(next(windows))

    @property
    def step(self) -> Step:
        window, within = self.window, self.count + 1 - self._opened_after
        ends = within == window.warmup, within == window.warmup + window.steps
        return Step(self._steps + 1, self.count + 1, *ends)

    @property
    def is_in_first_window(self) -> bool:
        return self._opened == 1

    def begin(self) -> bool:
        """Start recording at the first GEMM. False in a data loader's worker."""
        if not self._has_begun:
            self._has_begun = True
            if torch.utils.data.get_worker_info() is not None:
                self._record.is_of_worker = True
            else:
                if not self._is_endless:
                    atexit.register(self._guarded, self._at_exit)
                self._record.write(events.Opened(self._opened))
                self._profiler.on_first_gemm()
                self.tell("begin")
        return not self._record.is_of_worker

    def tell(self, moment: str, *arguments: Any) -> None:
        """Call a method of `Instrument` on those that are attached."""
        if self.window.instruments:
            self._tell([*self.window.instruments, *(self._early or ())], moment, *arguments)

    def before_update(self, optimizer: Any = None) -> None:
        if self.window.instruments and not is_capturing():
            self.tell("before_update", self.step, optimizer)

    def end_step(self) -> None:
        if self.lets_step_pass():
            self._opened_after = self.count = self.count + 1
            self._steps += 1
        else:
            self._end_step()

    @on_jobs_gpu
    def _end_step(self) -> None:
        if ending.has_ended():
            ending.end_at_once(self._record)
        if not self.begin():
            return
        step, window = self.step, self.window
        self.count, self._steps = step.count, step.number
        if self._early:
            self._guarded(self._close_early)
        # Between looks there is nothing to record.
        if window.instruments or not self._is_endless:
            self.tell("end_step", step)
            is_warmup = step.count - self._opened_after <= window.warmup
            phase = events.WARMUP if is_warmup else window.phase
            self._record.write(events.Step(step.number, step.count, phase, time.time()))
        if step.count == 1:
            self._record.keep_open()
            self._record.announce("stepping")
            self.tell("flush")
        if step.number == 1:
            if not self._is_endless:
                self._record.wait_for("may-go-on")
            self._profiler.on_first_step()
        if window.is_traced:
            self._profiler.push(label("step", step.number))
            self._profiler.pop()
        # An instrument may have begun the count again.
        if step.ends_window and self.count:
            self.cut()
        elif self._early is None and self.count and self.step.ends_warmup:
            self._early = window.early
            self._attach(window.early)

    @on_jobs_gpu
    def cut(self) -> None:
        """Close the window, even in the middle of a step, and open the next."""
        if self.window.instruments:
            self._guarded(self._close)
        if following := self._guarded(next, self._windows, None):
            self._open(following)
        elif not self._is_endless:
            ending.end_job(self._record)

    def restart(self) -> None:
        """Begin the count again: the steps so far were start-up."""
        if self.count and self.is_in_first_window:
            self._record.write(events.Restart(self._steps))
            self.count = 0

    def rewind(self) -> None:
        """Make the running step the last of warm-up: it does work that later ones will not."""
        is_measured = self.window.is_traced and self.count >= self.window.warmup
        if is_measured and self._rewinds < _MOST_REWINDS:
            self._rewinds += 1
            self._record.write(events.Rewind(self._steps))
            self.count = self.window.warmup - 1

    def _open(self, window: Window) -> None:
        self.window, self._opened_after = window, self.count
        self._opened += 1
        # A launcher that only imports torch leaves no record, and a look needs no such mark.
        if self._has_begun and not self._is_endless:
            self._record.write(events.Opened(self._opened))
        self._attach(window.instruments)

    def _attach(self, instruments: Sequence[Instrument]) -> None:
        for instrument in instruments:
            self._guarded(instrument.attach, self.window, self.step)
            self._guarded(instrument.hooks.apply)

    def _close_early(self) -> None:
        instruments, self._early = self._early or (), ()
        self._undo_hooks(instruments)
        _synchronize()
        self._tell(instruments, "flush")
        self._tell(instruments, "detach")

    def _unhook(self) -> Sequence[Instrument]:
        instruments = [*self.window.instruments, *(self._early or ())]
        self.window, self._early = _BETWEEN, ()
        self._undo_hooks(instruments)
        return instruments

    def _undo_hooks(self, instruments: Sequence[Instrument]) -> None:
        for instrument in reversed(instruments):
            self._guarded(instrument.hooks.undo)

    def _close(self) -> None:
        is_traced, instruments = self.window.is_traced, self._unhook()
        _synchronize()
        self._tell(instruments, "flush")
        if is_traced:
            with pausing_together(None if self._record.is_rehearsal else world()):
                # The first process to stop nsys stops it for all.
                self._record.meet_peers("measured")
                self._profiler.stop()
                self._record.meet_peers("untraced")
        self._tell(instruments, "detach")

    @on_jobs_gpu
    def _tell(self, instruments: Sequence[Instrument], moment: str, *arguments: Any) -> None:
        for instrument in instruments:
            self._guarded(getattr(instrument, moment), *arguments)

    @on_jobs_gpu
    def _at_exit(self) -> None:
        """Keep what a job that ends by itself has shown so far."""
        instruments = self._unhook()
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            if instruments and not ending.has_ended():
                _synchronize()
                self._profiler.on_exit()
        self._tell(instruments, "flush")
        if not (self.is_in_first_window or hasattr(sys, "last_value")):
            self._tell(instruments, "detach")
            self.on_early_end()

    def _after_fork(self) -> None:
        # A child of a training process is a worker. One forked before any GEMM may be a rank.
        self._record.is_of_worker = self._has_begun


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
