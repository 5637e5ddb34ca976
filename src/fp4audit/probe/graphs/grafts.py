"""Runs hooks inside the replays of the job's CUDA graphs.

During a capture a hook launches nothing: its place in the graph and its arguments are noted. The
graph is therefore the one that the bare job would have. When a window wants to see inside, each
hook is called at last, and what it launches is grafted into the graph at its place. The grafts are
taken out again as the window closes, and made anew for the next.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..boundaries import is_capturing
from ..hooks import Hooks
from ..patching import FAILED, After, Before
from . import driver, scratch
from .aliases import alias

_Work = Callable[[], object]


class _Point(NamedTuple):
    place: driver.Place
    work: Callable[..., object]
    given: tuple[Any, ...] = ()  # its arguments


@dataclass
class _Capture:
    points: list[_Point] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)


@dataclass
class _Added:
    nodes: list[int] = field(default_factory=list)
    on_host: list[_Work] = field(default_factory=list)


class Grafts:
    def __init__(self, on_capture: Hooks) -> None:
        """`on_capture` are the hooks that have to be in place during each capture."""
        self._on_capture, self._were_in_place = on_capture, False
        self._recording: _Capture | None = None
        self._captures: WeakKeyDictionary[Any, _Capture] = WeakKeyDictionary()
        # This window's copy of each graph's points, which its graft uses up.
        self._waiting: WeakKeyDictionary[Any, deque[_Point]] = WeakKeyDictionary()
        self._kept: WeakSet[Any] = WeakSet()  # those that keep their graph only on our account
        self._added: dict[Any, _Added] = {}
        self._adding: _Added | None = None
        self._last_stream: Any = None
        self.room = 0.0  # the bytes that grafts may still keep until they are removed
        self.has_skipped = False

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and is_capturing()

    def observe_captures(self, hooks: Hooks) -> None:
        graph_class = torch.cuda.CUDAGraph
        if not hasattr(graph_class, "instantiate"):  # it came with torch 2.8
            return

        def keeping(initialize: Any) -> Any:
            def initialize_and_keep(graph: Any, keep_graph: bool = False) -> None:
                initialize(graph, True)
                if not keep_graph:
                    self._kept.add(graph)

            return initialize_and_keep

        hooks.replace(graph_class, "__init__", keeping)
        hooks.observe(graph_class, "capture_begin", self._capture_begin)
        hooks.observe(graph_class, "capture_end", self._capture_end)
        hooks.observe(graph_class, "reset", self._forget)

    def postpone(self, before: Before, *args: Any, **options: Any) -> After:
        """Note a hook's call, for when the graph that is being captured gets its grafts."""
        after: list[After | None] = []

        def begin(args: Any, options: Any) -> None:
            after[:] = [before(*args, **options)]

        def finish(result: Any) -> None:
            if hook := after.pop():
                hook(result)

        self._note(begin, args, options)
        return partial(self._note, finish)

    def label(self, label: Any) -> None:
        """Note something about the graph that is being captured."""
        if self._recording is not None:
            self._recording.labels.append(label)

    def labels_of(self, graph: Any) -> list[Any]:
        return self._captures.get(graph, _Capture()).labels

    def in_each_replay(self, work: _Work) -> None:
        """Do work on the host: now, or if a graph is getting its grafts, whenever that runs."""
        if self._adding is None:
            work()
        else:
            self._adding.on_host.append(work)

    def before_replay(self, graph: Any, last: _Work) -> bool:
        """Add the graph's grafts, unless it has them. `last` follows them all. Says if it has."""
        if graph in self._captures and graph not in self._waiting:
            self._copy_points()
        points = self._waiting.get(graph, deque())
        try:
            # A pipeline has forward graphs for each microbatch, and each would keep its samples.
            if points and self.room < 0 and torch._C._current_autograd_node() is None:
                self.has_skipped = True
            elif points:
                before = torch.cuda.memory_allocated()
                self._graft(graph, points, last)
                self.room -= torch.cuda.memory_allocated() - before
        finally:
            points.clear()
        if graph not in self._added:
            return False
        # The grafts of all graphs share their memory.
        stream = torch.cuda.current_stream()
        if self._last_stream not in (None, stream):
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        for work in self._added[graph].on_host:
            work()
        return True

    def remove(self) -> None:
        self._waiting.clear()
        self._last_stream, self.has_skipped = None, False
        for graph in list(self._added):
            self._restore(graph)
        scratch.release()

    def _note(self, work: Callable[..., object], *given: Any) -> None:
        if self._recording is not None and is_capturing():
            place = driver.place_of(torch.cuda.current_stream().cuda_stream)
            self._recording.points.append(_Point(place, work, alias(given)))

    def _copy_points(self) -> None:
        """A sample lives as long as its tensor's alias, so each window gets aliases of its own.

        All graphs are copied together, since one reads what another has made.
        """
        storages = WeakIdKeyDictionary()
        for graph, capture in list(self._captures.items()):
            if graph not in self._waiting:
                copies = (x._replace(given=alias(x.given, storages)) for x in capture.points)
                self._waiting[graph] = deque(copies)

    def _graft(self, graph: Any, points: deque[_Point], last: _Work) -> None:
        raw = graph.raw_cuda_graph()
        if any(each.place.graph != raw for each in points) or not driver.can_be_edited(raw):
            raise driver.DriverError("a CUDA graph has conditions or allocates memory")
        # Before any graft is among them.
        followers = deque(driver.followers(each.place) for each in points)
        points.append(_Point(driver.Place(raw, [], set()), last))
        followers.append(set())
        self._adding = self._added[graph] = _Added()
        added = self._adding.nodes
        try:
            with scratch.in_use() as stream:
                # Each point is let go, so that the samples of its tensors are freed in their turn.
                while points:
                    place, work, given = points.popleft()
                    behind, waiting = [*place.behind, *added[-1:]], list(followers.popleft())
                    if node := driver.add_captured(raw, behind, stream, partial(work, *given)):
                        added.append(node)
                        driver.make_wait(raw, waiting, node)
            graph.instantiate()
        except Exception:
            self._restore(graph)
            raise
        finally:
            self._adding = None

    def _restore(self, graph: Any) -> None:
        for node in self._added.pop(graph).nodes:
            driver.remove(node)
        graph.instantiate()

    def _capture_begin(self, graph: Any, *_: Any, **__: Any) -> After:
        def record(result: Any) -> None:
            if result is not FAILED:
                self._forget(graph)
                self._recording = self._captures[graph] = _Capture()
                self._were_in_place = self._on_capture.is_applied
                self._on_capture.apply()

        return record

    def _capture_end(self, graph: Any) -> After:
        if self._recording is not None and not self._were_in_place:
            self._on_capture.undo()
        self._recording = None

        def instantiate(result: Any) -> None:
            # torch would have, had it not been told to keep the graph.
            if result is not FAILED and graph in self._kept:
                graph.instantiate()

        return instantiate

    def _forget(self, graph: Any) -> None:
        self._captures.pop(graph, None)
        self._waiting.pop(graph, None)
        self._added.pop(graph, None)
