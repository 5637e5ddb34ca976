"""PyTorch's collectives, seen in the dispatcher as its GEMMs are.

Every way to call one ends at these operators: coalesced and functional collectives, compiled code,
and C++ callers such as DDP's reducer and Transformer Engine's quantizers.
"""

import functools
from contextlib import suppress
from typing import Any

import torch

from ..core import Probe
from ..events import SMALL_BYTES
from ..instruments.collectives import Load
from ..patching import After

# The operation, and which argument holds the whole tensors.
_OPERATORS = {
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "barrier": ("all_reduce", 0),
    "alltoall_": ("all_to_all", 0),
    "alltoall_base_": ("all_to_all", 0),
    "broadcast_": ("broadcast", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
    # At their root. The other ranks do the opposite.
    "gather_": ("recv", 0),
    "scatter_": ("send", 1),
    "reduce_": ("recv", 0),
}
# The position of the root's rank, and what the other ranks do.
_ROOTED = {"gather_": (3, "send", 1), "scatter_": (3, "recv", 0), "reduce_": (3, "send", 0)}
# Scale factors are at most an eighth of the data that they travel with.
_MINOR_SHARE = 0.25
_MAXIMUM = 4  # of ReduceOp


def attach(probe: Probe, _torch: object) -> None:
    if not torch.distributed.is_available():
        return
    for name in _OPERATORS:
        if operator := getattr(torch.ops.c10d, name, None):
            observe = functools.partial(_observe, probe, name)
            probe.collectives.hooks.observe_operator(operator.default, observe)
            if "reduce" in name:
                reducing = functools.partial(_reducing, probe, name)
                probe.sums.on_reductions.observe_operator(operator.default, reducing)


def attach_fsdp(probe: Probe, module: Any) -> None:
    """Note which module FSDP2 serves. It gathers ahead, so that may not be the running one."""
    thread = probe.collectives.thread

    def serving(group: Any, *_: object, **__: object) -> After:
        earlier, modules = thread.owner, group.modules
        thread.owner = modules[0] if len(modules) == 1 else max(modules, key=_weights)
        return lambda _result: setattr(thread, "owner", earlier)

    for name in ("unshard", "post_backward"):
        probe.collectives.hooks.observe(module.FSDPParamGroup, name, serving, optional=True)


def _weights(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _observe(probe: Probe, name: str, _keys: object, /, *args: Any, **_: object) -> After | None:
    if not probe.collectives.is_recording:
        return None
    boxed, *reduction = (each for each in args if isinstance(each, torch.ScriptObject))
    group = torch.distributed.ProcessGroup.unbox(boxed)
    op, position = _OPERATORS[name]
    if name in _ROOTED and group.rank() != args[_ROOTED[name][0]]:
        op, position = _ROOTED[name][1:]
    wholes = [args[position]] if name == "alltoall_" else _listed(args[position])
    if group.size() == 1 or not (loads := _loads(list(map(_listed, wholes)), group)):
        return None
    traits = {
        "optimizer": probe.optimizer_depth > 0,
        "max": "small" in loads[0].traits and any(map(_is_maximum, reduction)),
        "uneven": name == "alltoall_base_" and bool(args[3]),
        "parameter": op == "all_gather" and _is_parameter(_listed(args[1])[0]),
        "shard": op == "all_gather" and probe.layers.is_shard(_listed(args[1])[0]),
    }
    leave = probe.collectives.open(op, loads, group, [t for t in traits if traits[t]])
    # On the host, no kernel shows for how long the caller waits.
    waits_unseen = not loads[0].on_gpu and _is_blocking(args)
    return functools.partial(_wait_and, leave) if waits_unseen else leave


def _reducing(probe: Probe, name: str, _keys: object, /, *args: Any, **_: object) -> After | None:
    op, position = _OPERATORS[name]
    tensors = [tensor for each in _listed(args[position]) for tensor in _listed(each)]
    after = probe.sums.before_reduction(tensors)
    if not (after and op == "all_reduce" and _is_blocking(args)):
        return None
    return after if tensors[0].is_cuda else functools.partial(_wait_and, after)


def _is_blocking(args: tuple[Any, ...]) -> bool:
    """Only `async_op` can be False."""
    return any(each is False for each in args)


def _wait_and(leave: After, result: object) -> None:
    work = result[-1] if isinstance(result, tuple) else result
    # An error is raised again by the caller's own wait.
    with suppress(Exception):
        torch.distributed.Work.unbox(work).wait()
    leave(result)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _loads(wholes: list[list[Any]], group: Any) -> list[Load]:
    """What travels. Each whole is a list of its parts."""
    wholes = [parts for parts in wholes if parts and not parts[0].is_meta]
    sizes = [sum((t._values() if t.is_sparse else t).nbytes for t in parts) for parts in wholes]
    is_gloo = group.name() == "gloo"  # which takes a GPU's tensors through the host
    minor = max(sizes, default=0) * _MINOR_SHARE
    loads = []
    for (first, *_), size in zip(wholes, sizes, strict=True):
        traits = tuple(t for t, limit in (("minor", minor), ("small", SMALL_BYTES)) if size < limit)
        loads.append(Load(first.dtype, size, first.is_cuda and not is_gloo, traits))
    return loads


def _is_maximum(reduction: Any) -> bool:
    return bool(reduction._has_method("op") and reduction.op() == _MAXIMUM)


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
