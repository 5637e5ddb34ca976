"""Finds the frozen and evaluating layers that a backward pass goes through.

Their Dgrad usually shows that. But an autograd.Function may compute it with a kernel that the probe
cannot see, and the layer would then pass for one that is only evaluated.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..events import Reached
from ..instrument import Instrument, Step, Window
from ..layers.owners import LINEAR
from ..layers.tape import Forward
from ..layers.weights import weights_of
from ..record import Record
from .gemms import Gemms


class BackwardPaths(Instrument):
    """Walks the autograd graph, but only in a step in which such a layer is new."""

    def __init__(self, record: Record, gemms: Gemms) -> None:
        super().__init__(record)
        self._gemms = gemms
        self._known_sites = 0
        self._idle: set[tuple[int, bool]] = set()
        self._is_due = False

    def attach(self, window: Window, step: Step) -> None:
        self._known_sites = 0

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        sites = self._gemms.placed[self._known_sites :]
        self._known_sites += len(sites)
        # Every GEMM of Transformer Engine is seen.
        idle = {_occasion(f) for call, f, _ in sites if call.backend != "te" and _seems_idle(f)}
        self._is_due |= not idle <= self._idle
        self._idle |= idle
        for node in _functions_behind(outputs) if self._is_due else []:
            forwards = self._gemms.tape.inside(node)
            occasions = list(map(_occasion, forwards))
            if self._idle.intersection(occasions) and _gives_result_of(node, forwards[0]):
                self.record.write(Reached(occasions))

    def end_step(self, step: Step) -> None:
        self._is_due = False


def _occasion(forward: Forward) -> tuple[int, bool]:
    return forward.layer.id, forward.evaluating


def _gives_result_of(node: Any, last: Forward) -> bool:
    """Whether the node returns that GEMM's result. A loss may run a teacher on the side."""
    widths = (each.shape[-1] for each in node._input_metadata if each.shape)
    return last.n in widths and "Checkpoint" not in node.name()


def _seems_idle(forward: Forward) -> bool:
    layer = forward.layer
    # A compiled region's node may hold layers that its backward pass leaves out.
    if forward.no_grad or layer.compiled or layer.kind != LINEAR or layer.owner() is None:
        return False
    return forward.evaluating or not any(weight.requires_grad for weight in weights_of(layer))


def _functions_behind(outputs: Iterable[Any]) -> Iterator[Any]:
    pending, visited = [getattr(output, "grad_fn", None) for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [before for before, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                yield node
