"""Times steps and keeps their losses without ever making the host wait for the GPU."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ..events import Timing
from ..instrument import Instrument
from ..record import Record


@dataclass
class _Step:
    number: int
    start: Any
    end: Any = None
    losses: list[Any] = field(default_factory=list)


class Clock(Instrument):
    def __init__(self, record: Record) -> None:
        self._record = record
        self._running = _Step(0, None)
        self._finished: list[_Step] = []
        self._was_paused = False

    def note_loss(self, loss: Any) -> None:
        self._running.losses.append(loss.detach())

    def end_step(self, number: int, following: str) -> None:
        self._running.number, self._running.end = number, _now()
        self._finished.append(self._running)
        self._running = _Step(0, self._running.end)

    def write(self) -> None:
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            while self._finished and _has_passed(self._finished[0].end):
                step = self._finished.pop(0)
                loss = sum(float(part) for part in step.losses) if step.losses else None
                self._record.write(Timing(step.number, _microseconds(step.start, step.end), loss))
        self._was_paused = True

    def enter(self, phase: str) -> None:
        if self._was_paused:
            self._running.start, self._was_paused = _now(), False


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
