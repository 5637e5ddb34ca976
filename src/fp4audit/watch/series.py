"""A campaign's course, in the job's own steps. Times are Unix seconds."""

from dataclasses import dataclass

from fp4audit.verdict.finding import Finding


@dataclass
class Point:
    """What one look measured."""

    step: int
    time: float
    gauges: dict[str, dict[str, float]]  # by gauge and layer, the worst of all ranks


@dataclass
class Mark:
    """Something that the job did just before a step."""

    step: int
    kind: str  # evaluation, save, resume or restart


@dataclass
class Episode:
    """A finding, from the look that first saw it to the one that no longer did."""

    finding: Finding  # its `step` is that first look's
    absent_step: int | None  # the last look before, in which it was not seen
    last_step: int
    cleared_step: int | None = None
    absences: tuple[int, ...] = ()  # the looks since `last_step`, while it is not yet cleared
    is_undone: bool = False  # the job has gone back to before it
    is_told: bool = False  # to the user's command


@dataclass
class Stretch:
    """Steps that no look vouches for. Both ends lie outside it."""

    after_step: int
    before_step: int
    seconds: float
    cause: str | None = None
