"""Times steps and keeps their losses without ever making the host wait for the GPU."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ..events import UNTRACED, Timing
from ..instrument import Instrument, Step, Window
from ..record import Record

_MOST_KEPT = 256


@dataclass
class _Step:
    number: int
    start: Any
    end: Any = None
    losses: list[Any] = field(default_factory=list)


class Clock(Instrument):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.steps = 0
        self.untraced_s: deque[float] = deque(maxlen=_MOST_KEPT)
        self._is_untraced = False
        self._running = _Step(0, None)
        self._finished: deque[_Step] = deque()

    def attach(self, window: Window, step: Step) -> None:
        self._is_untraced = window.phase == UNTRACED
        self._running = _Step(0, _now() if step.number > 1 else None)

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        if loss is not None:
            self._running.losses.append(loss.detach())

    def end_step(self, step: Step) -> None:
        self.steps = self._running.number = step.number
        self._running.end = _now()
        self._finished.append(self._running)
        self._running = _Step(0, self._running.end)

    def flush(self) -> None:
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            while self._finished and _has_passed(self._finished[0].end):
                step = self._finished.popleft()
                loss = sum(float(part) for part in step.losses) if step.losses else None
                duration_us = _microseconds(step.start, step.end)
                self.record.write(Timing(step.number, duration_us, loss))
                if duration_us and self._is_untraced:
                    self.untraced_s.append(duration_us / 1e6)
            self._running.start = _now()  # the flush is no part of the next step


def _now() -> Any:
    if not torch.cuda.is_initialized():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _has_passed(moment: Any) -> bool:
    return isinstance(moment, float) or bool(moment.query())


def _microseconds(start: Any, end: Any) -> float | None:
    if type(start) is not type(end):
        return None
    return float((end - start) * 1e6 if isinstance(end, float) else start.elapsed_time(end) * 1e3)
