"""Runs hooks inside the replays of the job's CUDA graphs.

During a capture a hook launches nothing: its place in the graph and its arguments are noted. The
graph is therefore the one that the bare job would have. When a window wants to see inside, each
hook is called at last, and what it launches is grafted into the graph at its place. The grafts are
taken out again as the window closes.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from ..boundaries import is_capturing
from ..hooks import Hooks
from ..patching import FAILED, After, Before
from . import driver, scratch
from .aliases import alias

_Work = Callable[[], object]


class _Point(NamedTuple):
    place: driver.Place
    work: _Work


class Grafts:
    def __init__(self, on_capture: Hooks) -> None:
        """`on_capture` are the hooks that have to be in place during each capture."""
        self._on_capture, self._were_in_place = on_capture, False
        self._recording: deque[_Point] | None = None
        self._waiting: WeakKeyDictionary[Any, deque[_Point]] = WeakKeyDictionary()
        self._kept: WeakSet[Any] = WeakSet()  # those that keep their graph only on our account
        self._added: dict[Any, list[int]] = {}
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
        args, options, after = alias(args), alias(options), list[After | None]()
        self._note(lambda: after.append(before(*args, **options)))

        def finish(result: Any) -> None:
            if hook := after.pop():
                hook(result)

        return lambda result: self._note(functools.partial(finish, alias(result)))

    def before_replay(self, graph: Any, last: _Work) -> None:
        """Add the graph's grafts, unless it has them. `last` follows them all."""
        points = self._waiting.pop(graph, None)
        # A pipeline has forward graphs for each microbatch, and each would keep its own samples.
        if points and self.room < 0 and torch._C._current_autograd_node() is None:
            self.has_skipped = True
        elif points:
            before = torch.cuda.memory_allocated()
            self._graft(graph, points, last)
            self.room -= torch.cuda.memory_allocated() - before
        if graph in self._added:
            # The grafts of all graphs share their memory.
            stream = torch.cuda.current_stream()
            if self._last_stream not in (None, stream):
                stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def remove(self) -> None:
        for graph in list(self._added):
            self._restore(graph)
        self._last_stream, self.has_skipped = None, False
        scratch.release()

    def _note(self, work: _Work) -> None:
        if self._recording is not None and is_capturing():
            place = driver.place_of(torch.cuda.current_stream().cuda_stream)
            self._recording.append(_Point(place, work))

    def _graft(self, graph: Any, points: deque[_Point], last: _Work) -> None:
        raw = graph.raw_cuda_graph()
        if any(each.place.graph != raw for each in points) or not driver.can_be_edited(raw):
            raise driver.DriverError("a CUDA graph has conditions or allocates memory")
        # Before any graft is among them.
        followers = deque(driver.followers(each.place) for each in points)
        points.append(_Point(driver.Place(raw, [], set()), last))
        followers.append(set())
        added = self._added[graph] = []
        try:
            with scratch.in_use() as stream:
                # Each point is let go, so that the samples of its tensors are freed in their turn.
                while points:
                    place, work = points.popleft()
                    waiting = list(followers.popleft())
                    if node := driver.add_captured(raw, [*place.behind, *added[-1:]], stream, work):
                        added.append(node)
                        driver.make_wait(raw, waiting, node)
            graph.instantiate()
        except Exception:
            self._restore(graph)
            raise

    def _restore(self, graph: Any) -> None:
        for node in self._added.pop(graph):
            driver.remove(node)
        graph.instantiate()

    def _capture_begin(self, graph: Any, *_: Any, **__: Any) -> After:
        def record(result: Any) -> None:
            if result is not FAILED:
                self._recording = self._waiting[graph] = deque()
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
        self._waiting.pop(graph, None)
        self._added.pop(graph, None)
