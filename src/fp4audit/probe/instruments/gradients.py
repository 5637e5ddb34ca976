"""Looks for weight gradients that are all zero or not finite."""

import math
from typing import Any

from .. import events
from ..instrument import Instrument
from ..layers.owners import LINEAR, Layer, Layers, matrices
from ..record import Record


class Gradients(Instrument):
    def __init__(self, record: Record, layers: Layers) -> None:
        self._record, self._layers = record, layers

    def before_update(self, phase: str, optimizer: Any) -> None:
        if phase != events.INSPECTED:
            return
        # A loss scaler overflows on purpose now and then.
        overflow = getattr(optimizer, "found_inf", None)
        try:
            if overflow is None or not bool(overflow):
                self._record.write(events.Gradients(_states(self._layers.all)))
        except RuntimeError as error:
            self._record.note("The gradients could not be read", error)


def _states(layers: list[Layer]) -> dict[int, str]:
    states = {}
    for layer in layers:
        if layer.kind != LINEAR or layer.owner() is None:
            continue
        extremes = [float(x) for gradient in _gradients(layer) for x in gradient.aminmax()]
        if not all(map(math.isfinite, extremes)):
            states[layer.id] = "non-finite"
        elif extremes:
            states[layer.id] = "alive" if any(extremes) else "zero"
    return states


def _gradients(layer: Layer) -> list[Any]:
    weights = matrices(layer.owner())
    named = [w for name, w in weights.items() if name.removesuffix("_weight") == layer.suffix]
    gradients = []
    for weight in named or weights.values():
        # Where Wgrad accumulates into main_grad, .grad is a placeholder.
        gradient = getattr(weight, "main_grad", None)
        gradient = weight.grad if gradient is None else gradient
        gradient = getattr(gradient, "_local_tensor", gradient)
        if (
            weight.requires_grad
            and gradient is not None
            and gradient.numel()
            and not gradient.is_sparse
        ):
            gradients.append(gradient.detach())
    return gradients
