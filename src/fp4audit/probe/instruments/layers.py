"""What the record says of each layer: its path, its structure and what frameworks declare."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from .. import events
from ..instrument import Instrument
from ..layers import naming
from ..layers.lineage import class_count
from ..layers.naming import Placement
from ..layers.owners import LINEAR, Layer, Layers
from ..layers.weights import are_frozen, features, gradient_of, matrices
from ..record import Record

# Adds what a framework declares of the layer that is so placed.
Describer = Callable[[events.Layer, Placement], None]
# Narrower parameters are mostly gates, filters and state, and too small to matter if they are not.
_NARROWEST_WEIGHT = 128


class Descriptions(Instrument):
    def __init__(self, record: Record, layers: Layers) -> None:
        super().__init__(record)
        self.describers: list[Describer] = []
        self._layers = layers
        self._class_counts: set[int] = set()  # the widths of the logits that losses were made of
        self._written = 0
        self.repeats = False  # it serves a whole campaign, in which layers may be frozen or thawed
        self._known: dict[Layer, events.Layer] = {}
        self._unused: list[str] = []

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        is_due = self._written < len(self._layers.all)
        if is_due and loss is not None and (classes := class_count(loss)):
            self._class_counts.add(classes)

    def flush(self) -> None:
        """Record the new layers. It takes all of them to give each a path of its own."""
        layers = self._layers.all
        first, self._written = self._written, len(layers)
        if self.repeats:
            self._repeat()
        if first == len(layers):
            return
        placements = naming.place(layers)
        described = list(map(_described, layers))
        vocabularies: dict[int, list[int]] = {}
        for layer, placed in placements.items():
            own = described[layer.id]
            own.maps_to_vocabulary = layer.out_features in self._class_counts
            own.maps_to_vocabulary |= naming.maps_to_vocabulary(layer, placed, vocabularies)
            own.frozen = are_frozen(matrices(placed.chain[-1]).values())
            own.maps_to_experts = naming.maps_to_experts(layer, placed)
            for describer in self.describers:
                describer(own, placed)
        for layer, path in naming.paths(placements).items():
            described[layer.id].module = path
        for own in described[first:]:
            self.record.write(own)
        self._known |= {layer: described[layer.id] for layer in placements if layer.id >= first}
        self._unused = list(_unused(placements, only_trained=self.repeats))
        self.record.write(events.UnusedWeights(self._unused))

    def _repeat(self) -> None:
        self._known = {x: own for x, own in self._known.items() if x.owner() is not None}
        for layer, own in self._known.items():
            if (frozen := are_frozen(matrices(layer.owner()).values())) != own.frozen:
                self._known[layer] = replace(own, frozen=frozen)
                self.record.write(self._known[layer])
        self.record.write(events.UnusedWeights(self._unused))


def _described(layer: Layer) -> events.Layer:
    name, features = layer.suffix or layer.type_name or "", (layer.in_features, layer.out_features)
    return events.Layer(layer.id, name, layer.kind, layer.type_name, *features, layer.coarse)


def _unused(placements: dict[Layer, Placement], only_trained: bool) -> Iterator[str]:
    """The modules with a weight matrix that no GEMM has used, in the models that run GEMMs."""
    owners = {id(placed.chain[-1]) for layer, placed in placements.items() if layer.kind == LINEAR}
    roots = {id(placed.chain[0]): placed.chain[0] for placed in placements.values()}
    for root in roots.values():
        for placed in naming.below(root):
            module = placed.chain[-1]
            # An owner may use its children's weights, as a compiled region does.
            is_unused = owners.isdisjoint(map(id, placed.chain)) and _has_weight(module)
            if is_unused and (not only_trained or _is_trained_linear(module)):
                yield placed.path or type(module).__name__


def _is_trained_linear(module: Any) -> bool:
    """Its gradient shows that a GEMM has used it, which no hook saw."""
    gradients = map(gradient_of, matrices(module).values())
    return all(features(module)) and any(x is not None and bool(x.any()) for x in gradients)


def _has_weight(module: Any) -> bool:
    sizes = (min(matrix.shape[-2:]) for matrix in matrices(module).values())
    return "num_embeddings" not in vars(module) and max(sizes, default=0) >= _NARROWEST_WEIGHT
