"""What the schedule asks of an instrument."""

from typing import Any

# The phase after the last step.
FINISHED = "finished"


class Instrument:
    """Records one kind of evidence. It overrides the moments that it needs, and may raise."""

    def begin(self) -> None:
        """The process is about to run its first GEMM."""

    def before_update(self, count: int, optimizer: Any) -> None:
        """The gradients of this step of the plan are ready. A job may have no optimizer."""

    def end_step(self, number: int, following: str) -> None:
        """A step has ended. Whatever takes time here slows the next, whose phase is given."""

    def write(self) -> None:
        """Record what is known by now. No step is being timed."""

    def enter(self, phase: str) -> None:
        """A phase begins, or goes on after the probe has paused the job."""
