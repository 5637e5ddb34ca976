"""A watched process's record. It stays in memory, and is handed in one look at a time."""

from collections.abc import Collection
from dataclasses import replace

from .. import events
from ..events import Event
from ..plan import Plan
from ..record import Record

# These are said once, and hold for as long as the process lives.
_LASTING = (events.Request, events.Option, events.Selector, events.Reached)
# A job may capture graphs without end.
_MOST_STANDING = 100_000


class LookRecord(Record):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.is_setting_up = True  # so a problem bears on all later looks
        self._events: list[Event] = []
        self._standing: dict[str, Event] = {}
        self._layers: dict[int, Event] = {}
        self._recipes: list[Event] = []

    def write(self, event: Event) -> None:
        if isinstance(event, events.Layer):
            self._layers[event.id] = event
        elif self._stands(event):
            self._standing[repr(event)] = event
            if len(self._standing) > _MOST_STANDING:
                del self._standing[next(iter(self._standing))]
        elif not isinstance(event, events.Opened | events.Restart) and self._is_new(event):
            self._events.append(event)

    def take(self, steps: Collection[int]) -> list[Event]:
        """All that a judge needs of these steps. The rest is dropped."""
        self._keep_recipes()
        own = self._drop()
        known = [*self._standing.values(), *(e for e in own if not isinstance(e, events.Recipe))]
        calls = (each for each in own if isinstance(each, events.Calls) and each.step in steps)
        called = {site for each in calls for site in each.counts}
        taken, layers = list(self._recipes), set()
        for event in known:
            if isinstance(event, events.Site):
                if event.id in called:
                    taken.append(replace(event, step=None))
                    layers.add(event.layer)
            elif _step_of(event) in (None, *steps):
                taken.append(event)
        return [*(self._layers[each] for each in sorted(layers & self._layers.keys())), *taken]

    def _keep_recipes(self) -> None:
        """An autocast around the whole loop, or inside a graph, is entered only once."""
        self._recipes = [x for x in self._events if isinstance(x, events.Recipe)] or self._recipes

    def _drop(self) -> list[Event]:
        dropped, self._events = self._events, []
        self._declared.clear()
        return dropped

    def pass_over(self) -> None:
        """Drop a window that is no look. The next look is told of its problems."""
        if self.is_setting_up:
            self._keep_recipes()
        if self._events:
            for problem in [each for each in self._drop() if isinstance(each, events.Problem)]:
                self.write(problem)

    def keep_open(self) -> None:
        pass

    def announce(self, stage: str) -> None:
        pass

    def announce_if_alone(self, world_size: int) -> None:
        pass

    def _stands(self, event: Event) -> bool:
        if isinstance(event, events.Site):
            return event.captured
        if isinstance(event, events.Attention):
            from ..boundaries import is_capturing  # the job has imported torch by now

            return is_capturing()
        return self.is_setting_up if type(event) is events.Problem else type(event) in _LASTING


def _step_of(event: Event) -> int | None:
    if isinstance(event, events.Step):
        return event.number
    return event.step if isinstance(event, events.Calls | events.Timing) else None
