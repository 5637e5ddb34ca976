"""Counts calls step by step, those that a CUDA graph replays included."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from ..hooks import Hooks

T = TypeVar("T")


class Tally(Generic[T]):
    def __init__(self, hooks: Hooks) -> None:
        self.running: list[T] = []
        self._steps: list[tuple[int, list[T]]] = []
        self._capturing: list[T] = []
        self._in_graphs: weakref.WeakKeyDictionary[Any, list[T]] = weakref.WeakKeyDictionary()
        hooks.observe(torch.cuda.CUDAGraph, "capture_begin", self.capture)
        hooks.observe(torch.cuda.CUDAGraph, "replay", self._replay)

    def add(self, call: T, is_captured: bool) -> None:
        """Count a call in this step, or in each replay of the graph that is being captured."""
        (self._capturing if is_captured else self.running).append(call)

    def end_step(self, number: int) -> None:
        if self.running:
            self._steps.append((number, self.running))
        self.running = []

    def take(self) -> Iterator[tuple[int, list[T]]]:
        """Each finished step with its calls, once."""
        while self._steps:
            yield self._steps.pop(0)

    def capture(self, graph: Any, *_: object, **__: object) -> None:
        self._capturing = self._in_graphs[graph] = []

    def _replay(self, graph: Any) -> None:
        self.running += self._in_graphs.get(graph, [])
