"""Looks that are to show what an earlier one could not: whether weights move, or scales fit."""

from collections.abc import Iterator

from .. import events
from ..events import Event

_WEIGHTS, _SCALES = "weights", "scales"


class FollowUps:
    """Steps are given as the probe's counts."""

    def __init__(self, span: int, every: int) -> None:
        self._span, self._every = span, every
        self._due: dict[str, int] = {}
        self._longer_spans: list[int] = []

    def of_new_layers(self, look: int) -> None:
        self._due[_WEIGHTS] = look + self._span

    def of_first_scales(self, look: int) -> None:
        self._due[_SCALES] = look + events.DELAYED_SCALING_STEPS

    def of_still_weights(self, look: int) -> None:
        self._due[_WEIGHTS] = look + self._span
        self._longer_spans = [*_longer(self._span, self._every)]

    def wait_for_masters(self, look: int, found: list[Event]) -> None:
        """Weights that stand still are at fault only once their masters have moved far enough."""
        updates = (each for each in found if isinstance(each, events.Update))
        lagging = (x for x in updates if x.holder == "copy" and x.learning_rate and not x.changed)
        if self._longer_spans and _WEIGHTS not in self._due and any(lagging):
            self._due[_WEIGHTS] = look + self._longer_spans.pop(0)

    def take(self, count: int) -> bool:
        """Whether any is due by this step."""
        earlier, self._due = self._due, {x: at for x, at in self._due.items() if at > count}
        return len(self._due) < len(earlier)

    @property
    def steps(self) -> list[int]:
        return [*self._due.values()]


def _longer(span: int, limit: int) -> Iterator[int]:
    while (span := 3 * span) < limit:
        yield span
