"""Looks for weight gradients that are all zero or not finite."""

import math
from typing import Any

import torch

from .. import events
from ..instrument import Instrument, Step, Window
from ..layers.owners import Layer, Layers
from ..layers.shards import Part, parts_of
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
        try:
            states = states_of(layers := _updated_by(optimizer, self._layers.linear()))
            if not _has_overflowed(optimizer, states):
                norm = _norm(layers) if with_norm else None
                self._unwritten.append(events.Gradients(states, self._count, norm))
        except RuntimeError as error:
            self.record.note("The gradients could not be read", error)


def _has_overflowed(optimizer: Any, states: dict[int, str]) -> bool:
    """A loss scaler does so on purpose now and then. DeepSpeed's notices only inside the update."""
    scale = getattr(optimizer, "loss_scale", None)
    will_skip = isinstance(scale, int | float) and scale > 1 and "non-finite" in states.values()
    return will_skip or bool(getattr(optimizer, "found_inf", False))


def _updated_by(optimizer: Any, linear: list[Layer]) -> list[Layer]:
    """The optimizer's layers, as another's gradients may be cleared. With master copies, all."""
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
    weights = {id(weight) for group in groups for weight in group["params"]}
    own = [x for x in linear if any(id(part.parameter) in weights for part in parts_of(x))]
    return own or linear


def states_of(layers: list[Layer]) -> dict[int, str]:
    states = {}
    for layer in layers:
        parts = _with_gradients(layer)
        extremes = [float(x) for part in parts for x in part.gradient.detach().aminmax()]
        if not all(map(math.isfinite, extremes)):
            states[layer.id] = "non-finite"
        elif any(extremes):
            states[layer.id] = "alive"
        elif parts:
            states[layer.id] = events.ZERO_SHARD if parts[0].is_shard else events.ZERO
    return states


def _norm(layers: list[Layer]) -> float | None:
    whole = (x.gradient.detach() for y in layers for x in _with_gradients(y) if not x.is_shard)
    distinct = {each.data_ptr(): each for each in whole}
    floats = (each for each in distinct.values() if type(each) is torch.Tensor)
    norms = [
        float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))
        for x in floats
    ]
    return math.hypot(*norms) if norms and all(map(math.isfinite, norms)) else None


def _with_gradients(layer: Layer) -> list[Part]:
    trained = (part for part in parts_of(layer) if part.parameter.requires_grad)
    held = (part for part in trained if part.gradient is not None)
    return [part for part in held if part.gradient.numel() and not part.gradient.is_sparse]
