"""Tells the layers that stay in high precision by design."""

import re

from fp4audit.audit.model import Layer
from fp4audit.data import load_rules

HEAD, ROUTER, SMALL = "output head", "router", "too small to quantize"
PRODUCT, OPTIMIZER = "product of activations, as in attention", "optimizer matmul"
_IN_BLOCK = re.compile(r"(?<!heads)(^|\.)\d+\.(.*\.)?\w+$")


def exemption(layer: Layer, is_last: bool) -> str | None:
    """Why this layer may run high. `is_last` means that no linear layer runs after it."""
    if layer.kind != "linear":
        return OPTIMIZER if layer.kind == "optimizer" else PRODUCT
    module, inputs, outputs = layer.module, layer.in_features, layer.out_features
    if not (inputs and outputs):
        return None
    head, router, small = (load_rules("layers")[key] for key in ("head", "router", "small"))
    # An MLP may be as wide as the vocabulary by chance, and a block may have a "head" of its own.
    is_in_block = _IN_BLOCK.search(module)
    if is_last and (layer.maps_to_vocabulary or "Embedding" in (layer.type or "")):
        return HEAD
    if not is_in_block and re.fullmatch(head["names"], module):
        return HEAD
    ends_the_model = is_last and not is_in_block
    if ends_the_model and outputs > inputs and re.fullmatch(head["last_names"], module):
        return HEAD
    narrows = outputs <= min(router["most_experts"], inputs // 2)
    if narrows and (layer.maps_to_experts or re.fullmatch(router["names"], module)):
        return ROUTER
    if any(size % small["alignment"] and size <= small["widest"] for size in (inputs, outputs)):
        return SMALL
    # As many outputs as there are classes.
    return HEAD if ends_the_model and outputs % small["alignment"] else None
