"""What the record says of each layer: its path, its structure and what frameworks declare."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import events
from ..instrument import Instrument
from ..layers import naming
from ..layers.lineage import class_count
from ..layers.naming import Placement
from ..layers.owners import LINEAR, Layer, Layers
from ..layers.weights import are_frozen, matrices
from ..record import Record

# Adds what a framework declares of the layer that is so placed.
Describer = Callable[[events.Layer, Placement], None]
# Narrower parameters are mostly gates, filters and state, and too small to matter if they are not.
_NARROWEST_WEIGHT = 128


class Descriptions(Instrument):
    def __init__(self, record: Record, layers: Layers) -> None:
        super().__init__(record)
        self.describers: list[Describer] = []
        # It is given the placements of all layers, and what was recorded of the new ones.
        self.on_placed: Callable[[dict[Layer, Placement], list[events.Layer]], None] | None = None
        self._layers = layers
        self._class_counts: set[int] = set()  # the widths of the logits that losses were made of
        self._written = 0

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        is_due = self._written < len(self._layers.all)
        if is_due and loss is not None and (classes := class_count(loss)):
            self._class_counts.add(classes)

    def flush(self) -> None:
        """Record the new layers. It takes all of them to give each a path of its own."""
        layers = self._layers.all
        first, self._written = self._written, len(layers)
        if first == len(layers):
            return
        placements = naming.place(layers, self._layers.modules())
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
        self.record.write(events.UnusedWeights(list(_unused(placements))))
        if self.on_placed:
            self.on_placed(placements, described[first:])


def _described(layer: Layer) -> events.Layer:
    name, features = layer.suffix or layer.type_name or "", (layer.in_features, layer.out_features)
    return events.Layer(layer.id, name, layer.kind, layer.type_name, *features, layer.coarse)


def _unused(placements: dict[Layer, Placement]) -> Iterator[str]:
    """The modules with a weight matrix that no GEMM has used, in the models that run GEMMs."""
    owners = {id(placed.chain[-1]) for layer, placed in placements.items() if layer.kind == LINEAR}
    roots = {id(placed.chain[0]): placed.chain[0] for placed in placements.values()}
    for root in roots.values():
        for placed in naming.below(root):
            module = placed.chain[-1]
            # An owner may use its children's weights, as a compiled region does.
            if owners.isdisjoint(map(id, placed.chain)) and has_weight(module):
                yield placed.path or type(module).__name__


def has_weight(module: Any) -> bool:
    sizes = (min(matrix.shape[-2:]) for matrix in matrices(module).values())
    return "num_embeddings" not in vars(module) and max(sizes, default=0) >= _NARROWEST_WEIGHT
