"""Decides which calls end a training step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

# From the weakest sign of a step to the strongest. A stronger one starts the count anew.
BACKWARD, OPTIMIZER, EXPLICIT = 0, 1, 2


class Boundaries:
    def __init__(self, end_step: Callable[[], None], restart: Callable[[], None]) -> None:
        self.sign = BACKWARD
        self.capturing_graph: Callable[[], Any] = lambda: None
        self._end_step = end_step
        self._restart = restart
        self._anchor: int | None = None
        self._others: set[int] = set()
        self._in_graphs: weakref.WeakKeyDictionary[Any, list[tuple[int, int]]]
        self._in_graphs = weakref.WeakKeyDictionary()

    def rely_on(self, sign: int) -> None:
        if sign > self.sign:
            self.sign = sign
            self.forget_actors()
            self._restart()

    def forget_actors(self) -> None:
        """Let whoever steps next mark the ends of steps."""
        self._anchor = None

    def happened(self, sign: int, actor: int = 0) -> None:
        """Note an optimizer's step, a backward pass or the user's mark, which may end a step."""
        self.rely_on(sign)
        if sign < self.sign:
            return
        if is_capturing():
            if (graph := self.capturing_graph()) is not None:
                self._in_graphs.setdefault(graph, []).append((sign, actor))
            return
        # From one step of an optimizer to its next is one whole step, however many others step
        # in between. If another steps twice meanwhile, the anchor has dropped out.
        if self._anchor in (None, actor) or actor in self._others:
            self._anchor = actor
            self._others.clear()
            self._end_step()
        else:
            self._others.add(actor)

    def expect_optimizer(self) -> None:
        self.rely_on(OPTIMIZER)

    def expect_marks(self) -> None:
        self.rely_on(EXPLICIT)

    def marked(self) -> None:
        self.happened(EXPLICIT)

    def replayed(self, graph: Any) -> None:
        for sign, actor in self._in_graphs.get(graph, []):
            self.happened(sign, actor)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
