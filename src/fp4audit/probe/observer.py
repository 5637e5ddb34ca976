"""The probe of one process: it takes the job through the phases of an audit, and ends it."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import cublaslt_log
from .boundaries import OPTIMIZER, Boundaries
from .callers import callers
from .clock import StepClock
from .gemms import Gemms, is_capturing
from .gradients import gradient_states
from .hooks import FAILED, After, Hooks
from .layer_records import Describer, write_layers
from .process import describe_process, is_data_loader_worker
from .profilers import make_profiler
from .protocol import INSPECTED, Plan, label
from .record import Record
from .references import time_references


class Probe:
    def __init__(self, plan: Plan, record: Record) -> None:
        self.plan = plan
        self.record = record
        self.hooks = Hooks(record)
        self.profiler = make_profiler(plan)
        self.gemms = Gemms(record, self.profiler)
        self.clock = StepClock(record)
        self.boundaries = Boundaries(self._end_step, self._restart)
        self.describers: list[Describer] = []
        self.when_tracing_begins: list[Callable[[], None]] = []
        self.when_tracing_ends: list[Callable[[], None]] = []
        self.optimizer_depth = 0
        self._step = 0  # finished steps since the count last began
        self._marks = 0  # finished steps in all
        self._begun = False
        self._tracing = True
        self._ended = False
        self._described_layers = 0
        os.register_at_fork(after_in_child=self._after_fork)

    def is_tracing(self) -> bool:
        """Whether GEMMs are being recorded. The first one to ask starts the recording."""
        if not self._begun:
            self._begun = True
            if is_data_loader_worker():
                self.hooks.enabled = self._tracing = False
            else:
                self.record.write("process", **describe_process())
                atexit.register(self.hooks.guarded, self._at_exit)
                self.profiler.on_first_gemm()
                for callback in self.when_tracing_begins:
                    callback()
        return self._tracing

    def request(self, precision: str, origin: str, detail: str, source: str | None = None) -> None:
        """Record that the job asked for a precision, by default at the line that is running."""
        if self._tracing:
            source = source or callers().source
            self.record.write(
                "request", precision=precision, origin=origin, detail=detail, source=source
            )

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> After:
        """Observe a call of an optimizer's `step`. One that wraps others counts once."""
        self.optimizer_depth += 1
        is_outermost = self.optimizer_depth == 1
        # A closure runs the forward and backward passes inside `step`.
        has_closure = any(map(callable, (*args, *kwargs.values())))
        has_range = False
        if is_outermost and not has_closure:
            self.inspect_gradients(optimizer)
            if has_range := self.is_tracing():
                self.profiler.push(label("optimizer", 0))

        def after(result: Any) -> None:
            self.optimizer_depth -= 1
            if has_range:
                self.profiler.pop()
            if is_outermost and result is not FAILED:
                if has_closure:
                    self.inspect_gradients(optimizer)
                self.boundaries.happened(OPTIMIZER, id(optimizer))

        return after

    def inspect_gradients(self, optimizer: Any = None) -> None:
        if self.plan.phase(self._step + 1) != INSPECTED or self._ended or is_capturing():
            return
        # A loss scaler overflows on purpose now and then.
        overflow = getattr(optimizer, "found_inf", None)
        try:
            if overflow is None or not bool(overflow):
                states = gradient_states(self.gemms.layers.all)
                self.record.write("gradients", states=list(states.items()))
        except RuntimeError as error:
            self.record.note("The gradients could not be read", error)

    def _end_step(self) -> None:
        if self._ended:
            # The script swallowed SystemExit and trained on.
            sys.stdout.flush()
            os._exit(0)
        self._step += 1
        self._marks += 1
        tracing = self.is_tracing()
        self.clock.end_step(self._marks)
        self.gemms.end_step()
        if self._step < self.plan.warmup:
            self.gemms.forget_sources()
        phase = self.plan.phase(self._step)
        self.record.write("step", step=self._marks, count=self._step, phase=phase, time=time.time())
        if self._marks == 1:
            self.record.announce("stepping")
            self.hooks.guarded(self._describe)
            self.profiler.on_first_step()
            self.clock.skip_pause()
        if tracing:
            self.profiler.push(label("step", self._marks))
            self.profiler.pop()
        if self._step == self.plan.last_traced_step and tracing:
            self.hooks.guarded(self._end_tracing)
        if self._step == self.plan.total_steps - 1:
            cublaslt_log.start(self.record.folder)
        if self._step == self.plan.total_steps:
            self._ended = True
            self.hooks.guarded(self._finish)
            raise SystemExit(0)

    def _restart(self) -> None:
        if self._step and self._tracing:
            self.record.write("restart", after=self._marks)
            self._step = 0

    def _end_tracing(self) -> None:
        self._tracing = False
        _synchronize()
        self.clock.write()
        # The first process to stop nsys stops it for all.
        self.record.meet_peers("measured")
        self.profiler.stop()
        for undo in self.when_tracing_ends:
            undo()
        self._describe()
        self.record.meet_peers("untraced")
        self.clock.skip_pause()

    def _finish(self) -> None:
        cublaslt_log.stop()
        _synchronize()
        self.clock.write()
        self.record.write("process", **describe_process())
        if self.plan.references and torch.cuda.is_initialized():
            try:
                time_references(self.gemms, self.record)
            except RuntimeError as error:
                self.record.note("Timing the references failed", error)
        self.record.write("finished")
        self.record.meet_peers("finished")

    def _describe(self) -> None:
        self.record.write("process", **describe_process())
        layers = self.gemms.layers.all
        new = layers[self._described_layers :]
        self._described_layers = len(layers)
        if new:
            write_layers(self.record, new, layers, self.describers)

    def _at_exit(self) -> None:
        """Keep what a job that ends by itself has shown so far."""
        if self._ended:
            return
        self._describe()
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            _synchronize()
            self.clock.write()
            if self.plan.profiler == "torch":
                self.profiler.stop()

    def _after_fork(self) -> None:
        # A child of a training process is a worker. One forked before any GEMM may be a rank.
        if self._begun:
            self.hooks.enabled = False


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
