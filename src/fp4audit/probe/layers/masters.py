"""Which optimizer trains a weight, and through which master copy."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..backends.te_storage import storage_of
from ..numerics.decoding import decoded, is_decodable
from ..numerics.samples import is_readable
from .weights import local

# A master is known by the values at one of its ends, as nothing else ties it to its weight.
_COMPARED = 128
_ALIKE = 0.9


class Master(NamedTuple):
    optimizer: Any
    tensor: Any
    start: int  # in the flattened weight, of which it may be a shard


def holders(optimizers: Iterable[Any]) -> dict[int, Any]:
    """The optimizer of each parameter, by its id."""
    return {id(p): o for o in optimizers for group in o.param_groups for p in group["params"]}


def find_masters(weights: list[Any], optimizers: Iterable[Any]) -> dict[int, Master]:
    """By the weight's id. A shard from the middle of a weight is not found, nor one of twins."""
    own = set(map(id, weights))
    copies = [each for each in _copies(optimizers) if id(each[1]) not in own]
    weights = [each for each in weights if has_values(each) and local(each).numel() >= _COMPARED]
    found: dict[int, Master] = {}
    for end in (0, -1) if copies and weights else ():
        part = slice(-_COMPARED, None) if end else slice(_COMPARED)
        ends = [rows_of(w, _rows_at(w, end)).flatten()[part] for w in weights]
        others = [local(tensor).detach().view(-1)[part].to(ends[0].device) for _, tensor in copies]
        directions = (torch.nn.functional.normalize(torch.stack(x).cpu()) for x in (ends, others))
        # Not a matmul, which the probe might take for the job's.
        first, second = directions
        is_alike = torch.stack([(second * each).sum(1) for each in first]) > _ALIKE
        is_alike &= (is_alike.sum(0) == 1) & (is_alike.sum(1, keepdim=True) == 1)
        for row, column in is_alike.nonzero().tolist():
            optimizer, tensor = copies[column]
            if (spare := local(weights[row]).numel() - local(tensor).numel()) >= 0:
                found[id(weights[row])] = Master(optimizer, tensor, spare if end else 0)
        if len(found) == len(weights):
            break
    return found


def has_values(weight: Any) -> bool:
    """Whether `rows_of` can read it."""
    weight = _unwrapped(weight)
    if storage := storage_of(weight):
        has_rows = is_readable(getattr(weight, storage.row_buffer))
        return weight.dim() == 2 and has_rows and is_decodable(weight)
    return is_readable(weight) and weight.dim() == 2 and weight.is_floating_point()


def rows_of(weight: Any, index: Any) -> Any:
    """In FP32, however it is stored."""
    weight = _unwrapped(weight)
    return decoded(weight, index, False) if storage_of(weight) else weight.detach()[index].float()


def _unwrapped(weight: Any) -> Any:
    return getattr(local(weight), "_tensor", local(weight))  # torchao's, for FSDP


def _rows_at(weight: Any, end: int) -> Any:
    """As many of its first or last rows as hold the compared values."""
    rows, width = local(weight).shape
    count = -(-_COMPARED // width)
    return torch.arange(count, device=weight.device) + (rows - count if end else 0)


def _copies(optimizers: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Whatever optimizers train in FP32."""
    for optimizer in optimizers:
        for held in (each for group in optimizer.param_groups for each in group["params"]):
            tensor = optimizer.state.get(held, {}).get("master_param", held)
            own = local(tensor)
            is_exact = is_readable(own) and own.dtype == torch.float32 and own.is_contiguous()
            if is_exact and own.numel() >= _COMPARED:
                yield optimizer, tensor
