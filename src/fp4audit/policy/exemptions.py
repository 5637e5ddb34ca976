"""Tells the layers that stay in high precision by design."""

import re

from fp4audit.audit.model import Gemm, Layer
from fp4audit.data import load_rules

HEAD, ROUTER, SMALL = "output head", "router", "too small to quantize"
PRODUCT, OPTIMIZER = "product of activations, as in attention", "optimizer matmul"
ADAPTER, FEW_ROWS = "low-rank, as adapters are", "too few rows to quantize"
FORWARD_ONLY = "no backward pass follows, as in evaluation or a frozen model"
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
    if ends_the_model and outputs % small["alignment"]:
        return HEAD
    adapter, (rank, width) = load_rules("layers")["adapter"], sorted((inputs, outputs))
    is_narrow = rank <= adapter["highest_rank"] and rank * adapter["narrowing"] <= width
    is_named = rank < width and re.fullmatch(adapter["names"], module)
    return ADAPTER if is_narrow or is_named else None


def has_few_rows(gemm: Gemm, most_tokens: int) -> bool:
    """Whether a layer, and no expert, sees few rows beside its job, as one for each image."""
    limits, tokens = load_rules("layers")["rows"], gemm.forward_shape[0]
    if not tokens or tokens > limits["most"] or tokens * limits["narrowing"] > most_tokens:
        return False
    return gemm.groups == 1 and not re.search(limits["but_names"], gemm.module or "")
