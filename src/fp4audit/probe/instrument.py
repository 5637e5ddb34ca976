"""Windows and instruments: what is recorded in which steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .events import MEASURED
from .hooks import Hooks
from .record import Record


class Window(NamedTuple):
    """Steps in which these instruments are attached. Outside windows only a step's end is seen."""

    phase: str
    steps: int
    instruments: Sequence["Instrument"]
    warmup: int = 0  # steps before these, which are recorded but not judged
    early: Sequence["Instrument"] = ()  # attached for the last step of warm-up only

    @property
    def is_traced(self) -> bool:
        return self.phase == MEASURED


@dataclass(frozen=True, slots=True)
class Step:
    """The step that is running."""

    number: int  # in the life of the process
    count: int  # as the plan counts, which may begin again
    ends_warmup: bool
    ends_window: bool


class Instrument:
    """Records one kind of evidence. It overrides the moments that it needs, and may raise.

    Its hooks are in place only while it is attached.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.hooks = Hooks(record)

    def attach(self, window: Window, step: Step) -> None:
        """A window opens with this step."""

    def begin(self) -> None:
        """The process is about to run its first GEMM."""

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        """A backward pass begins. `loss` is None unless it trains on a loss that can be read."""

    def before_update(self, step: Step, optimizer: Any) -> None:
        """The step's gradients are ready. A job may have no optimizer."""

    def before_optimizer(self, optimizer: Any) -> None:
        """An optimizer is about to update, be it inside another. A skipped step never gets here."""

    def end_step(self, step: Step) -> None:
        """A step has ended. Whatever takes time here slows the next."""

    def flush(self) -> None:
        """Record what is known by now. No step is being timed."""

    def detach(self) -> None:
        """The window has closed, and is flushed. Let go of all that only it needed."""
