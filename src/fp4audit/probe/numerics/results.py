"""The passes that a window is to judge, and what has become of each."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from .. import events
from ..instruments.gemms import Call
from ..layers.owners import Layer
from ..operands.tap import Tap
from ..record import Record
from .comparison import Figures, finite_values
from .samples import UnseenError

Pass = tuple[Layer, str]


class Results:
    def __init__(self, record: Record, tap: Tap) -> None:
        self.wanted: dict[Pass, Call] = {}
        self._record, self._tap = record, tap
        self._measured: dict[Pass, list[Figures]] = {}
        self._reasons: dict[Pass, str] = {}

    def attempt(self, key: Pass, work: Callable[[], object]) -> None:
        """Do tensor work for a wanted pass, and give that up if the work fails."""

        def finish() -> bool:
            try:
                work()
            except UnseenError as reason:
                self.give_up([key], str(reason))
            return True

        if key in self.wanted and not self._tap.quietly(finish):
            self.give_up([key], "failed")

    def add(self, key: Pass, *calls: Figures) -> None:
        """Keep the figures of these calls. Of all that a pass gets, the audit takes the worst."""
        if calls:
            self._measured.setdefault(key, []).extend(calls)

    def extend(self, key: Pass, shared: Figures) -> None:
        """Add figures that hold for all calls of a pass."""
        for figures in self._measured.get(key, []):
            figures |= shared

    def give_up(self, keys: Iterable[Pass], reason: str) -> None:
        """Look no further at these. The reason counts for those that have no figures."""
        for key in list(keys):
            if self.wanted.pop(key, None) is not None:
                self.note_unjudged(key, reason)

    def note_unjudged(self, key: Pass, reason: str) -> None:
        self._reasons[key] = reason

    def flush(self) -> None:
        for (layer, pass_), reason in self._reasons.items():
            if (layer, pass_) not in self._measured:
                self._record.write(events.Numbers(layer.id, pass_, unjudged=reason))
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            for (layer, pass_), calls in self._measured.items():
                for figures in calls:
                    self._record.write(events.Numbers(layer.id, pass_, finite_values(figures)))
        self._measured.clear()
        self._reasons.clear()
