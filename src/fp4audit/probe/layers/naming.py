"""Paths and structural facts of layers.

Resolved late: when a CUDA graph is captured, the model that holds a layer has not run yet.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..events import COMMUNICATOR
from .owners import Layer
from .weights import matrices

_WRAPPERS = {"_checkpoint_wrapped_module", "_forward_module", "_fsdp_wrapped_module", "_orig_mod"}
# Vocabularies are padded for alignment, at most by about this much.
_VOCABULARY_PADDING = 1024


@dataclass
class Placement:
    """Where a layer sits. Frameworks read it, and may renumber its path."""

    chain: list[Any]  # from the root down to the layer's module
    names: list[str]  # the attribute that leads to each of chain[1:]

    @property
    def path(self) -> str:
        names = [name for name in self.names if name not in _WRAPPERS]
        while names[:1] == ["module"]:
            del names[0]
        # A te.ops.Linear keeps its GEMM in an operation of its own.
        return ".".join(names[:-2] if names[-2:-1] == ["basic_ops"] else names)


def place(layers: list[Layer], modules: list[Any]) -> dict[Layer, Placement]:
    """The placement of every layer whose module is still alive, under its largest root."""
    owners = {layer: layer.owner() for layer in layers if layer.owner() is not None}
    children = {id(child) for module in modules for _, child in _children(module)}
    roots = [module for module in modules if id(module) not in children]
    trees = [{id(placed.chain[-1]): placed for placed in below(root)} for root in roots]
    trees.sort(key=len, reverse=True)
    placements = {}
    for layer, owner in owners.items():
        found = next((tree[id(owner)] for tree in trees if id(owner) in tree), None)
        if found and _is_fused_copy(found.chain[0]):
            found = _lender(owner, trees) or found
        names = list(found.names) if found else []
        placements[layer] = Placement(found.chain if found else [owner], names)
    return placements


def _is_fused_copy(root: Any) -> bool:
    return type(root).__module__.startswith("transformer_engine.pytorch.ops")


def _lender(owner: Any, trees: list[dict[int, Placement]]) -> Placement | None:
    """Megatron keeps te.ops outside its model, and lends them its own layers' weights."""
    borrowed = set(map(id, matrices(owner).values()))
    lenders = (
        placed
        for tree in trees
        for placed in tree.values()
        if not borrowed.isdisjoint(map(id, vars(placed.chain[-1]).get("_parameters", {}).values()))
        and not _is_fused_copy(placed.chain[0])
    )
    return next(lenders, None)


def below(root: Any) -> Iterator[Placement]:
    """The placement of a module and of each one in it. A shared module has its first only."""
    return _walk(Placement([root], []), set())


def paths(placements: dict[Layer, Placement]) -> dict[Layer, str]:
    """Module paths. Where two models would share one, each is prefixed with its class."""
    owners = {(p.path, id(p.chain[-1])) for of, p in placements.items() if of.kind != COMMUNICATOR}
    uses = Counter(path for path, _ in owners)
    clashing = {
        id(p.chain[0])
        for of, p in placements.items()
        if uses[p.path] > 1 and of.kind != COMMUNICATOR
    }
    prefixes: dict[int, str] = {}
    classes: Counter[str] = Counter()
    result = {}
    for layer, placement in placements.items():
        root = placement.chain[0]
        class_name = type(root).__name__
        if id(root) in clashing and id(root) not in prefixes:
            prefixes[id(root)] = f"{class_name}#{classes[class_name]}"
            classes[class_name] += 1
        parts = (prefixes.get(id(root)), placement.path, layer.suffix)
        # A whole model's collectives are those of no layer.
        unnamed = "" if layer.kind == COMMUNICATOR else class_name
        result[layer] = ".".join(filter(None, parts)) or unnamed
    return result


def maps_to_vocabulary(
    layer: Layer, placement: Placement, vocabularies: dict[int, list[int]]
) -> bool:
    """Whether the layer has one output for each entry of an embedding in its model."""
    root = placement.chain[0]
    if id(root) not in vocabularies:
        shapes = [
            (vars(m).get("num_embeddings"), vars(m).get("embedding_dim")) for m in root.modules()
        ]
        # A table of positions may be as long as the model is wide.
        vocabularies[id(root)] = [
            size for size, width in shapes if isinstance(size, int) and size != width
        ]
    return any(
        0 <= layer.out_features - size <= min(_VOCABULARY_PADDING, size // 8)
        for size in vocabularies[id(root)]
    )


def maps_to_experts(layer: Layer, placement: Placement) -> bool:
    """Whether the layer has one output for each expert that stands beside it."""
    if len(placement.chain) < 2:
        return False
    for _, sibling in _children(placement.chain[-2]):
        attributes = vars(sibling)
        counts = [attributes.get(name) for name in ("num_gemms", "num_groups", "num_experts")]
        if isinstance(sibling, torch.nn.ModuleList):
            counts.append(len(sibling))
        if layer.out_features in [count for count in counts if isinstance(count, int)]:
            return True
    return False


def _children(module: Any) -> list[tuple[str, Any]]:
    # A module that is being built or unpickled may have no attributes yet.
    return [item for item in vars(module).get("_modules", {}).items() if item[1] is not None]


def _walk(placed: Placement, seen: set[int]) -> Iterator[Placement]:
    module = placed.chain[-1]
    if id(module) not in seen:
        seen.add(id(module))
        yield placed
        for name, child in _children(module):
            yield from _walk(Placement([*placed.chain, child], [*placed.names, name]), seen)
