"""What the record says of each layer: its path, its structure and what frameworks declare."""

from collections.abc import Callable, Iterator
from typing import Any

from . import naming
from .layers import LINEAR, Layer, matrices
from .naming import Placement
from .record import Record

# Gives further facts of a layer's record: what a framework declares of it.
Describer = Callable[[Layer, Placement], dict[str, Any]]
# Narrower parameters are mostly gates, filters and state, and too small to matter if they are not.
_NARROWEST_WEIGHT = 128


def write_layers(
    record: Record, new: list[Layer], layers: list[Layer], describers: list[Describer]
) -> None:
    """Record the new layers. It takes all of them to give each a path of its own."""
    placements = naming.place(layers)
    declared: dict[Layer, dict[str, Any]] = {layer: {} for layer in layers}
    for layer, placement in placements.items():
        for describer in describers:
            declared[layer] |= describer(layer, placement)
    paths = naming.paths(placements)
    vocabularies: dict[int, list[int]] = {}
    for layer in new:
        placed = placements.get(layer)
        record.write(
            "layer",
            id=layer.id,
            module=paths.get(layer) or layer.suffix or layer.type_name,
            kind=layer.kind,
            type=layer.type_name,
            in_features=layer.in_features,
            out_features=layer.out_features,
            coarse=layer.coarse,
            maps_to_vocabulary=bool(
                placed and naming.maps_to_vocabulary(layer, placed, vocabularies)
            ),
            maps_to_experts=bool(placed and naming.maps_to_experts(layer, placed)),
            **declared[layer],
        )
    record.write("unseen", modules=list(_unseen(placements)))


def _unseen(placements: dict[Layer, Placement]) -> Iterator[str]:
    """The modules with a weight matrix that no GEMM has used, in the models that run GEMMs."""
    owners = {id(placed.chain[-1]) for layer, placed in placements.items() if layer.kind == LINEAR}
    roots = {id(placed.chain[0]): placed.chain[0] for placed in placements.values()}
    for root in roots.values():
        for placed in naming.below(root):
            module = placed.chain[-1]
            # An owner may use its children's weights, as a compiled region does.
            if owners.isdisjoint(map(id, placed.chain)) and _has_weight(module):
                yield placed.path or type(module).__name__


def _has_weight(module: Any) -> bool:
    sizes = (min(matrix.shape[-2:]) for matrix in matrices(module).values())
    return "num_embeddings" not in vars(module) and max(sizes, default=0) >= _NARROWEST_WEIGHT
