"""Where a rank keeps its part of a weight and its gradient, once ZeRO or FSDP1 has taken them.

Their own readers would communicate or move data, so this reads what they read.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .weights import gradient_of, weight_name, weights_of

_PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


class Part(NamedTuple):
    parameter: Any  # as an optimizer would hold it
    values: Any
    gradient: Any  # None if this rank has none just now
    is_shard: bool = True


def parts_of(layer: Any) -> list[Part]:
    """One for each of its weights of which this rank keeps any."""
    if weights := weights_of(layer):
        return list(map(_part, weights))
    owner, pattern = layer.owner(), rf"{re.escape(weight_name(layer, None))}\d*"
    named = {**vars(owner), **dict(owner._parameters.items())}
    # A flattened weight is no matrix, so only its name tells it from a bias.
    flattened = {n: x for n, x in named.items() if re.fullmatch(pattern, n) and torch.is_tensor(x)}
    return [part for each in flattened.items() if (part := _flat_part(owner, *each))]


def is_partitioned(weight: Any) -> bool:
    """Whether ZeRO 3 trains it."""
    return getattr(weight, "_z3_optimizer", None) is not None


def partition_of(weight: Any) -> Any:
    """This rank's part of the sum under ZeRO 3. None if the next pass will write over that."""
    zero = weight._z3_optimizer
    # Newer releases count a pass only as the next one begins.
    has_passed = zero.micro_step_id or getattr(zero, "_epilogue_ran_this_backward", False)
    return getattr(zero, _PARTITIONS, {}).get(weight.ds_id) if has_passed else None


def _part(weight: Any) -> Part:
    gradient = gradient_of(weight)
    if is_partitioned(weight):
        return Part(
            weight, weight.ds_tensor, partition_of(weight) if gradient is None else gradient
        )
    if gradient is None and (fragment := getattr(weight, "_hp_mapping", None)):
        with suppress(ValueError):  # it has none
            return Part(weight, weight, fragment.get_lp_grad_fragment(weight._index_in_param_group))
    return Part(weight, weight, gradient, is_shard=False)


def _flat_part(owner: Any, name: str, weight: Any) -> Part | None:
    if isinstance(weight, torch.nn.Parameter):
        is_fsdps = getattr(weight, "_fsdp_flattened", False)
        part = _part(weight)._replace(is_shard=True)
        return part if is_fsdps or is_partitioned(weight) else None
    flat = weight._base  # after an update, asking such a view for its history raises
    places = (getattr(flat, each, ()) for each in ("_param_infos", "_shard_param_infos"))
    for source, place in zip(*places, strict=True):
        if source.module is owner and source.param_name == name and place.in_shard:
            own = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
            shard, gradient = flat._local_shard, flat.grad
            # Under no_sync, the gradient is still whole.
            is_reduced = gradient is not None and gradient.shape == shard.shape
            return Part(flat, shard[own], gradient[own] if is_reduced else None)
    return None
