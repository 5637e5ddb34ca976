"""The passes that a window is to judge, and what has become of each."""

from collections import Counter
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
        self._reasons: dict[Pass, str] = {}  # the first for each
        self._seen: Counter[Pass] = Counter()
        self._missed: Counter[Pass] = Counter()

    def attempt(self, key: Pass, work: Callable[[], object]) -> bool:
        """Do tensor work for a call of a wanted pass. If the work fails, that call is missed."""

        def finish() -> str:
            try:
                work()
            except UnseenError as reason:
                return str(reason)
            return ""

        if key not in self.wanted:
            return False
        if (reason := self._tap.quietly(finish)) != "":
            self.miss([key], reason or "failed")
        return bool(reason == "")

    def see(self, key: Pass) -> None:
        """Count a call that was looked at."""
        self._tap.grafts.in_each_replay(lambda: self._seen.update([key]))

    def miss(self, keys: Iterable[Pass], reason: str, calls: int = 1) -> None:
        """Count calls of each of these passes that were not."""
        counts = dict.fromkeys(keys, calls)
        if reason == "hidden" and self._tap.grafts.has_skipped:
            reason = "memory"  # a graph that was left alone has made the operand
        for key in counts:
            self.note_unjudged(key, reason)
        self._tap.grafts.in_each_replay(lambda: self._missed.update(counts))

    def lose(self, keys: Iterable[Pass], reason: str) -> None:
        """What was kept of these passes' calls cannot be judged after all."""
        for key in keys:
            self.miss([key], reason, self._seen.pop(key, 0))

    def calls(self, key: Pass) -> int:
        return self._seen[key] + self._missed[key]

    def add(self, key: Pass, *calls: Figures) -> None:
        """Keep the figures of these calls. Of all that a pass gets, the audit takes the worst."""
        if calls:
            self._measured.setdefault(key, []).extend(calls)

    def extend(self, key: Pass, shared: Figures) -> None:
        """Add figures that hold for all calls of a pass."""
        for figures in self._measured.get(key, []):
            figures |= shared

    def drop(self, key: Pass) -> None:
        self._measured.pop(key, None)

    def give_up(self, keys: Iterable[Pass], reason: str) -> None:
        """Look no further at these. The reason counts for those that have no figures."""
        for key in list(keys):
            if self.wanted.pop(key, None) is not None:
                self.note_unjudged(key, reason)

    def note_unjudged(self, key: Pass, reason: str) -> None:
        self._reasons.setdefault(key, reason)

    def flush(self) -> None:
        for (layer, pass_), reason in self._reasons.items():
            if (key := (layer, pass_)) not in self._measured:
                self._record.write(events.Numbers(layer.id, pass_, unjudged=reason))
            elif self._missed[key]:
                share = self._seen[key] / self.calls(key)
                self._record.write(events.Numbers(layer.id, pass_, {"seen_share": share}, reason))
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            for (layer, pass_), calls in self._measured.items():
                for figures in calls:
                    self._record.write(events.Numbers(layer.id, pass_, finite_values(figures)))
        self.clear()

    def clear(self) -> None:
        for each in (self.wanted, self._measured, self._reasons, self._seen, self._missed):
            each.clear()
