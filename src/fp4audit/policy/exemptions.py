"""Tells the layers that stay in high precision by design."""

import re
from collections.abc import Iterable

from fp4audit.audit.model import Gemm, Layer
from fp4audit.data import load_rules
from fp4audit.wording import split_index

HEAD, ROUTER, SMALL = "output head", "router", "too small to quantize"
PRODUCT, OPTIMIZER = "product of activations, as in attention", "optimizer matmul"
ADAPTER, FEW_ROWS = "low-rank, as adapters are", "too few rows to quantize"
FORWARD_ONLY = "no backward pass follows, as in evaluation or a frozen model"
_IN_BLOCK = re.compile(r"(?<!heads)(^|\.)\d+\.(.*\.)?\w+$")


def exemption(layer: Layer, is_last: bool) -> str | None:
    """Why this layer may run high. `is_last` means that it is its rank's `last_layer`."""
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


def last_layer(backwards: Iterable[Layer], every: list[Layer]) -> Layer | None:
    """The layer that ends a rank's model, of those that ran forward, given from last to first.

    None does on a pipeline stage that ends in a block. But a block's layer that first ran late, as
    an expert may, does not displace a head that came after other layers of its stack.
    """
    late: set[tuple[str, int | None]] = set()  # blocks, by their stack and number
    for layer in backwards:
        block = split_index(layer.module)[:2]
        if block not in late and not _is_in_block(layer.module, every):
            earlier = every[: every.index(layer)] if late else []
            begun = {split_index(each.module)[0] for each in earlier}
            return layer if all(stack in begun for stack, _ in late) else None
        late.add(block)
    return None


def first_of_head(last: Layer, ran: list[Layer]) -> Layer | None:
    """The one layer that leads from the last block into the head, as in every model like BERT."""
    if len(ran) < 3 or ran[-1] is not last or exemption(last, is_last=True) != HEAD:
        return None
    block, layer = ran[-3:-1]
    is_between = _is_in_block(block.module, ran) and not _is_in_block(layer.module, ran)
    has_width = layer.in_features in (block.out_features, layer.out_features)
    if not (is_between and has_width and layer.out_features == last.in_features):
        return None
    # A projection that ends the trunk has the same shape, but lies with the blocks or by itself.
    parent = last.module.rpartition(".")[0] + "."
    is_one_module = [x for x in ran if x.module.startswith(parent)] == [layer, last]
    is_named = re.fullmatch(load_rules("layers")["head"]["first_names"], layer.module)
    return layer if is_one_module or is_named else None


def _is_in_block(module: str, every: list[Layer]) -> bool:
    """A model that is one numbered sequence may end in a head, which no other member is like."""
    if not _IN_BLOCK.search(module):
        return False
    stack, index, rest = split_index(module)
    others = (split_index(x.module) for x in every if x.module != module)
    is_named = re.fullmatch(load_rules("layers")["head"]["names"], module)
    return any(s == stack and (r == rest or (i == index and not is_named)) for s, i, r in others)


def has_few_rows(gemm: Gemm, most_tokens: int) -> bool:
    """Whether a layer, and no expert, sees few rows beside its job, as one for each image."""
    limits, tokens = load_rules("layers")["rows"], gemm.forward_shape[0]
    if not tokens or tokens > limits["most"] or tokens * limits["narrowing"] > most_tokens:
        return False
    return gemm.groups == 1 and not re.search(limits["but_names"], gemm.module or "")
