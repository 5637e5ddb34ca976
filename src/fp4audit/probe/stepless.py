"""Tells `check` how much a process has multiplied without ending a step."""

import os
import time
from contextlib import suppress

import torch

from .record import Record


class Stepless:
    """Only seconds with a GEMM count, so compiling and building a data set do not."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._second = 0
        self._busy_s = 0
        self._backward_passes = 0

    def note_gemm(self) -> None:
        # Autograd numbers its passes, and gives -1 outside one.
        self._backward_passes = max(self._backward_passes, torch._C._current_graph_task_id() + 1)
        if (second := int(time.monotonic())) == self._second or _is_compiling():
            return
        self._second, self._busy_s = second, self._busy_s + 1
        facts = f"{self._busy_s} {self._backward_passes} {_is_made(torch.optim.Optimizer):d}\n"
        with suppress(OSError):
            (self._record.folder / f"{os.getpid()}.stepless").write_text(facts)


def _is_compiling() -> bool:
    """Autotuning runs GEMMs for minutes."""
    return torch._guards.TracingContext.try_get() is not None


def _is_made(optimizer: type) -> bool:
    """torch marks the `step` of a class as its first instance is made."""
    is_marked = hasattr(getattr(optimizer, "step", None), "hooked")
    return is_marked or any(map(_is_made, optimizer.__subclasses__()))
