"""Looks for weight gradients that are all zero or not finite."""

import math
from typing import Any

import torch

from .. import events
from ..instrument import Instrument, Step, Window
from ..layers.owners import LINEAR, Layer, Layers
from ..layers.weights import gradient_of, matrices, weights_of
from ..record import Record


class Gradients(Instrument):
    """Looks where no step is timed: after warm-up and the trace, and in the last two steps."""

    def __init__(self, record: Record, layers: Layers) -> None:
        super().__init__(record)
        self._layers = layers
        self._phase, self._count = events.WARMUP, 0
        self._optimizer: Any = None
        self._unwritten: list[events.Gradients] = []

    def attach(self, window: Window, step: Step) -> None:
        self._phase = window.phase

    def before_update(self, step: Step, optimizer: Any) -> None:
        self._count = step.count
        if step.ends_warmup or self._phase == events.INSPECTED:
            self._look(optimizer, with_norm=True)
            self._write_looks()
        elif step.ends_window:
            self._optimizer = optimizer

    def detach(self) -> None:
        # The optimizer has just returned, so most scripts have not cleared them yet. As some have,
        # a second such look is written only with the last, which comes before the update.
        if self._phase != events.INSPECTED:
            self._look(self._optimizer)
        if self._phase == events.MEASURED:
            self._write_looks()
        self._optimizer = None

    def _write_looks(self) -> None:
        while self._unwritten:
            self.record.write(self._unwritten.pop(0))

    def _look(self, optimizer: Any, *, with_norm: bool = False) -> None:
        # A loss scaler overflows on purpose now and then.
        overflow = getattr(optimizer, "found_inf", None)
        try:
            if overflow is None or not bool(overflow):
                layers = _updated_by(optimizer, self._layers.all)
                norm = _norm(layers) if with_norm else None
                self._unwritten.append(events.Gradients(states_of(layers), self._count, norm))
        except RuntimeError as error:
            self.record.note("The gradients could not be read", error)


def _updated_by(optimizer: Any, layers: list[Layer]) -> list[Layer]:
    """The optimizer's layers, as another's gradients may be cleared. With master copies, all."""
    linear = [layer for layer in layers if layer.kind == LINEAR and layer.owner() is not None]
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
    weights = {id(weight) for group in groups for weight in group["params"]}
    own = [x for x in linear if not weights.isdisjoint(map(id, matrices(x.owner()).values()))]
    return own or linear


def states_of(layers: list[Layer]) -> dict[int, str]:
    states = {}
    for layer in layers:
        extremes = [float(x) for gradient in _gradients(layer) for x in gradient.aminmax()]
        if not all(map(math.isfinite, extremes)):
            states[layer.id] = "non-finite"
        elif extremes:
            states[layer.id] = "alive" if any(extremes) else "zero"
    return states


def _norm(layers: list[Layer]) -> float | None:
    distinct = {each.data_ptr(): each for layer in layers for each in _gradients(layer)}
    floats = (each for each in distinct.values() if type(each) is torch.Tensor)
    norms = [
        float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))
        for x in floats
    ]
    return math.hypot(*norms) if norms and all(map(math.isfinite, norms)) else None


def _gradients(layer: Layer) -> list[Any]:
    gradients = []
    for weight in weights_of(layer):
        gradient = gradient_of(weight)
        if (
            weight.requires_grad
            and gradient is not None
            and gradient.numel()
            and not gradient.is_sparse
        ):
            gradients.append(gradient.detach())
    return gradients
