"""Finds the forward GEMM behind a backward one, by autograd's sequence numbers."""

import bisect
import operator
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..events import Scope
from .owners import Layer

# A bound for jobs whose steps are never found.
_MOST_ENTRIES = 400_000
_number = operator.itemgetter(0)


class Forward(NamedTuple):
    """A forward GEMM, with what its backward GEMMs inherit."""

    layer: Layer
    tokens: int
    k: int
    n: int
    scope: Scope
    source: str | None
    recomputed: bool = False
    evaluating: bool = False
    no_grad: bool = False

    def shape_of(self, pass_: str) -> tuple[int, int, int]:
        if pass_ == "dgrad":
            return self.tokens, self.n, self.k
        if pass_ == "wgrad":
            return self.k, self.tokens, self.n
        return self.tokens, self.k, self.n


def in_custom_function() -> bool:
    """An autograd.Function turns both modes of differentiation off; `no_grad` only one."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entries: list[tuple[int, Forward]] = []
        self.nested_backwards = 0
        self.node: tuple[int, int] | None = None
        self.matched: set[tuple[int, str]] = set()


class Tape:
    def __init__(self, *, begins_late: bool = False) -> None:
        self.thread = _Thread()
        self._forward_entries: list[tuple[int, Forward]] = []
        self._latest: dict[int, dict[Layer, Forward]] = {}
        self._begins_late, self._step_began = begins_late, 0
        self._opener, self._first_number = self.thread.entries, torch.autograd._get_sequence_nr()
        self.spans_steps = False  # a backward pass has followed a forward pass of an earlier step

    def end_step(self) -> None:
        # Not by autograd's counter: a step may end on the thread of the backward pass.
        self._step_began = self._forward_entries[-1][0] if self._forward_entries else 0

    def is_older(self, node: Any) -> bool:
        """Whether an autograd node was made before this tape began."""
        if self._is_nested() or not self._begins_late:
            return False
        entries = self._forward_entries
        if entries is self._opener:
            return bool(node._sequence_nr() < self._first_number)
        # Another thread's numbers are known only by its first GEMM.
        return not entries or bool(node._sequence_nr() + 1 < entries[0][0])

    def add(self, forward: Forward, owner: Any) -> None:
        entries = self.thread.entries
        if len(entries) > _MOST_ENTRIES:
            del entries[: _MOST_ENTRIES // 2]
        entries.append((torch.autograd._get_sequence_nr(), forward))
        if not forward.recomputed:
            self._forward_entries = entries
        self._latest.setdefault(id(owner), {})[forward.layer] = forward

    def of_node(self, node: Any, *, only_inside: bool = False) -> list[Forward]:
        """The forward GEMMs of an autograd node, in the order of its backward."""
        thread, number = self.thread, node._sequence_nr()
        execution = (torch._C._current_graph_task_id(), number)
        if thread.node != execution:
            thread.node, thread.matched = execution, set()
        if self._is_nested():
            return _forwards(thread.entries, node, only_inside)
        self.spans_steps |= number < self._step_began
        return [] if self.is_older(node) else _forwards(self._forward_entries, node, only_inside)

    def _is_nested(self) -> bool:
        # Each thread numbers its own nodes. A reentrant checkpoint makes nodes on the autograd
        # thread and runs them in a nested backward; all others come from the forward thread.
        entries = self.thread.entries
        return (
            bool(self.thread.nested_backwards and entries) and entries is not self._forward_entries
        )

    def inside(self, node: Any) -> list[Forward]:
        """The same for a node that this thread has made, and that has not run yet."""
        return _forwards(self.thread.entries, node, only_inside=True)

    def of_module(self, module: Any) -> list[Forward]:
        """The same for a delayed Wgrad, which runs outside autograd."""
        return list(reversed(self._latest.get(id(module), {}).values()))

    def backwards(self) -> Iterator[Forward]:
        """The same for one that no module runs: every forward GEMM, from the last."""
        return (forward for _, forward in reversed(self._forward_entries))

    def of_running_function(self) -> Forward | None:
        """The latest forward GEMM, if the autograd.Function that made it is still running."""
        entries = self.thread.entries
        is_running = entries and entries[-1][0] == torch.autograd._get_sequence_nr()
        return entries[-1][1] if is_running and in_custom_function() else None

    def claim(self, candidates: list[tuple[Forward, str]]) -> tuple[Forward, str] | None:
        """The first of these passes that has not run yet in this node."""
        keys = [(id(forward), pass_) for forward, pass_ in candidates]
        matched = self.thread.matched
        if matched.issuperset(keys):
            matched.difference_update(keys)
        for key, candidate in zip(keys, candidates, strict=True):
            if key not in matched:
                matched.add(key)
                return candidate
        return None


def _forwards(entries: list[tuple[int, Forward]], node: Any, only_inside: bool) -> list[Forward]:
    # A node takes its number before its forward runs, so its GEMMs are the next ones.
    number = node._sequence_nr()
    first = bisect.bisect_right(entries, number, key=_number)
    if first == len(entries) or (only_inside and entries[first][0] != number + 1):
        return []
    holds_many = isinstance(node, torch.autograd.function.BackwardCFunction)
    holds_many = holds_many or "DifferentiableGraph" in node.name()  # TorchScript's
    end = bisect.bisect_right(entries, entries[first][0], key=_number)
    return [forward for _, forward in reversed(entries[first : end if holds_many else first + 1])]
