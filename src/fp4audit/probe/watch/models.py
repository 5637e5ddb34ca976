"""Follows the job's modules from look to look: those that freeze or thaw, and those gone unseen."""

import weakref
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from .. import events
from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Gemms
from ..instruments.layers import has_weight
from ..layers import naming
from ..layers.owners import LINEAR, Layer
from ..layers.weights import are_frozen, features, gradient_of, matrices
from ..record import Record


class _Linear(NamedTuple):
    module: "weakref.ref[Any]"
    path: str
    chain: frozenset[int]  # the ids of it and the modules above, which may use its weight


class Models(Instrument):
    """It keeps no module alive, and so must not keep placements."""

    def __init__(self, record: Record, gemms: Gemms) -> None:
        super().__init__(record)
        self._gemms = gemms
        self._described: dict[Layer, events.Layer] = {}
        self._linear: list[_Linear] = []
        self._earlier_gradients: dict[int, tuple[weakref.ref[Any], int]] = {}

    def learn(self, placements: dict[Layer, naming.Placement], new: list[events.Layer]) -> None:
        by_id = {each.id: each for each in new}
        self._described |= {x: by_id[x.id] for x in placements if x.id in by_id}
        roots = {id(each.chain[0]): each.chain[0] for each in placements.values()}
        every = [placed for root in roots.values() for placed in naming.below(root)]
        holders = Counter(id(w) for each in every for w in matrices(each.chain[-1]).values())
        self._linear = [
            _Linear(weakref.ref(module), placed.path, frozenset(map(id, placed.chain)))
            for placed in every
            if all(features(module := placed.chain[-1])) and has_weight(module)
            # A tied weight gets its gradient from the other module too.
            if all(holders[id(weight)] == 1 for weight in matrices(module).values())
        ]

    def attach(self, window: Window, step: Step) -> None:
        gradients = (gradient for each in self._linear for gradient in _gradients(each))
        self._earlier_gradients = {id(x): (weakref.ref(x), x._version) for x in gradients}

    def flush(self) -> None:
        self._described = {x: own for x, own in self._described.items() if not x.is_freed()}
        for layer, own in self._described.items():
            if (frozen := are_frozen(matrices(layer.owner()).values())) != own.frozen:
                self._described[layer] = replace(own, frozen=frozen)
                self.record.write(self._described[layer])
        ran = {each.forward.layer for each in self._gemms.placed}
        ran |= {layer for layer in self._described if layer.is_graphed}
        owners = {id(layer.owner()) for layer in ran if layer.kind == LINEAR}
        unseen = (each for each in self._linear if owners.isdisjoint(each.chain))
        paths = [each.path for each in unseen if any(map(self._is_new, _gradients(each)))]
        self.record.write(events.UnusedWeights(paths))

    def is_side_training(self) -> bool:
        """Whether the quantized layers live on, while this window has trained only others."""
        quantized = {x.forward.layer for x in self._gemms.kinds.values() if x.call.is_low}
        alive = {layer for layer in quantized if not layer.is_freed()}
        trained = {each.forward.layer for each in self._gemms.placed if each.pass_ == "wgrad"}
        known = {each.forward.layer for each in self._gemms.placed if not each.forward.no_grad}
        in_models = {id(each.module()) for each in self._linear}
        is_apart = bool(alive and trained) and alive.isdisjoint(known)
        # A layer that was swapped out may be held somewhere, but no longer by its model.
        return is_apart and not any(x.is_graphed or id(x.owner()) not in in_models for x in alive)

    def _is_new(self, gradient: Any) -> bool:
        """Whether this step has made it, which takes a GEMM."""
        earlier, version = self._earlier_gradients.get(id(gradient), (None, None))
        is_left_over = version == gradient._version and earlier and earlier() is gradient
        return not is_left_over and bool(gradient.any())


def _gradients(linear: _Linear) -> list[Any]:
    weights = matrices(module).values() if (module := linear.module()) is not None else ()
    return [each for each in map(gradient_of, weights) if each is not None]
