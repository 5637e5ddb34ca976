"""Gives each quantization a range in the trace, and tells which one made a GEMM's weight."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

from ..instrument import Instrument, Step
from ..labels import label
from ..patching import After
from ..profilers import Profiler
from ..record import Record


class _Thread(threading.local):
    in_range = False  # of a cast or of a GEMM, which never nest
    latest: Any = None  # the GEMM that was placed last


class Casts(Instrument):
    def __init__(self, record: Record, profiler: Profiler) -> None:
        super().__init__(record)
        self.thread = _Thread()
        self._profiler = profiler
        self._numbers = itertools.count()
        self._of_output: dict[int, int] = {}

    def open(self, *, may_be_skipped: bool = False) -> After | None:
        if self.thread.in_range or not self.hooks.is_applied:
            return None
        number = next(self._numbers)
        self._profiler.push(label("cast", number))
        self.thread.in_range = True

        def after(result: Any) -> None:
            self.thread.in_range = False
            self._profiler.pop()
            for output in result if isinstance(result, (list, tuple)) else [result]:
                if may_be_skipped:
                    self._of_output.pop(id(output), None)
                else:
                    self._of_output[id(output)] = number

        return after

    def claim(self, weights: Sequence[Any]) -> list[int]:
        """The casts that made these, unless an earlier GEMM has claimed them."""
        made = self._of_output
        return [made.pop(id(weight)) for weight in weights if id(weight) in made]

    def end_step(self, step: Step) -> None:
        self._of_output.clear()
