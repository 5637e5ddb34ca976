"""Answers each collective in the place of the absent peers.

These are the device kernels of torch's c10d operators, so every caller ends here: coalesced and
functional collectives, compiled code, and C++ such as DDP's reducer.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..boundaries import is_capturing
from ..core import Probe
from ..events import Stages
from ..hooks import hide_from_dynamo
from ..patching import lasting
from . import mirror, values
from .mail import Mail
from .refusals import refuse

# DDP broadcasts what every rank has worked out for itself.
_SYNCHRONIZERS = ("torch.nn.parallel.", "torch.distributed.utils.")
_OBJECT_CALLS = tuple(
    f"torch.distributed.distributed_c10d.{verb}_object_list"
    for verb in ("broadcast", "scatter", "send", "recv")
)


class Peers:
    """A method is given the group, and then its operator's other arguments."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._mail = Mail(probe.plan.mail, probe.plan.rank or 0)
        self._last_sent: dict[object, Any] = {}
        answers: dict[str, Callable[..., None]] = {
            "allreduce_ allreduce_coalesced_": mirror.all_reduce,
            "reduce_": mirror.reduce,
            "_allgather_base_ allgather_into_tensor_coalesced_": mirror.all_gather,
            "allgather_ gather_": mirror.gather,
            "allgather_coalesced_": mirror.gather_coalesced,
            "reduce_scatter_ _reduce_scatter_base_": mirror.reduce_scatter,
            "reduce_scatter_tensor_coalesced_": mirror.reduce_scatter,
            "alltoall_ alltoall_base_": mirror.all_to_all,
            "barrier monitored_barrier_": lambda *_: None,
            "broadcast_": self._broadcast,
            "scatter_": self._scatter,
            "send": self._send,
            "recv_": self._receive,
            "recv_any_source_": lambda _group, tensors, *_: values.invent(tensors[0]),
        }
        for names, answer in answers.items():
            for name in names.split():
                self._register(getattr(torch.ops.c10d, name).default, answer)
        # The work that torch makes of a future knows none of these.
        lasting.replace(dist.Work, "is_completed", lambda _original: lambda _work: True)
        lasting.replace(dist.Work, "wait", lambda _original: lambda *_, **__: True)
        lasting.replace(dist.Work, "_source_rank", lambda _original: lambda _work: 0)

    def _register(self, operator: Any, answer: Callable[..., None]) -> None:
        results, guarded = len(operator._schema.returns), self._probe.step_hooks.guarded

        def kernel(*args: Any) -> Any:
            guarded(_call, answer, args)
            work = guarded(_finished_work, args[0])
            return (None, work, (args[0], work))[results]

        hide_from_dynamo(kernel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for device in ("CPU", "CUDA"):
                lasting.replace_kernel(operator, device, kernel)

    def _broadcast(self, group: Any, tensors: list[Any], root: int, *_: Any) -> None:
        stack = mirror.stack()
        if group.size() == 1 or next(iter(stack), "").startswith(_SYNCHRONIZERS):
            return
        address = ("broadcast", hash(tuple(dist.get_process_group_ranks(group))))
        for tensor in tensors:
            if group.rank() == root:
                self._post(address, tensor)
            elif "megatron.training.training.build_train_valid_test_data_loaders" in stack:
                tensor.zero_()[0] = 1  # there is data to train on, and none to evaluate
            elif not (self._deliver(group, root, address, tensor) or self._is_weight(tensor)):
                self._call_on(group, root, tensor)
                values.keep_or_invent(tensor)

    def _is_weight(self, tensor: Any) -> bool:
        """This rank's own will do for those."""
        weights = (x for module in self._probe.layers.modules() for x in module.parameters(False))
        plain = (each for each in weights if type(each) is torch.nn.Parameter)
        return _storage(tensor) in map(_storage, plain)

    def _scatter(self, group: Any, outs: list[Any], parts: list[Any], root: int, *_: Any) -> None:
        if group.rank() == root:
            values.repeat(outs[0], parts[0][root])
            for rank, part in zip(dist.get_process_group_ranks(group), parts[0], strict=True):
                self._post(("scatter", rank), part)
        elif not self._deliver(group, root, ("scatter", dist.get_rank()), outs[0]):
            self._call_on(group, root, outs[0])
            values.invent(outs[0])

    def _send(self, group: Any, tensors: list[Any], peer: int, *_: Any) -> None:
        rank, tensor = dist.get_global_rank(group, peer), tensors[0]
        self._probe.record.write(Stages([rank], False))
        self._post(("send", rank), tensor)
        if not is_capturing() and (_is_object() or values.is_control(tensor)):
            self._last_sent[_kind(tensor)] = tensor.clone()

    def _receive(self, group: Any, tensors: list[Any], peer: int, *_: Any) -> None:
        tensor = tensors[0]
        self._probe.record.write(Stages([dist.get_global_rank(group, peer)], False))
        if self._deliver(group, peer, ("send", dist.get_rank()), tensor):
            return
        # A pipeline's stages tell each other the same shapes.
        if (echo := self._last_sent.get(_kind(tensor))) is not None:
            tensor.copy_(echo)
        else:
            self._call_on(group, peer, tensor)
            values.invent_message(tensor, is_gradient=peer == group.rank() + 1)

    def _post(self, address: object, tensor: Any) -> None:
        if not is_capturing():
            self._mail.post((address, _is_object()), tensor, always=_is_object())

    def _deliver(self, group: Any, peer: int, address: object, tensor: Any) -> bool:
        sender = dist.get_global_rank(group, peer)
        return not is_capturing() and self._mail.deliver(sender, (address, _is_object()), tensor)

    def _call_on(self, group: Any, peer: int, tensor: Any) -> None:
        """Where no guess will do, have the sender run first. A later rank may need this one."""
        sender = dist.get_global_rank(group, peer)
        can_call = self._mail.can_call_on(sender)
        is_leader = peer < group.rank() and peer in (0, group.rank() - 1)
        if _is_object() or (can_call and is_leader and values.is_control(tensor)):
            refuse(
                self._probe.record,
                f"it needs a value that only rank {sender} knows",
                "Rehearse the ranks before it too, or have each rank work that value out itself.",
                sender if can_call else None,
            )


def _call(answer: Callable[..., None], args: tuple[Any, ...]) -> None:
    at = next(i for i, each in enumerate(args) if isinstance(each, torch.ScriptObject))
    with torch.no_grad():
        answer(dist.ProcessGroup.unbox(args[at]), *map(_data, args[:at]), *args[at + 1 :])


def _data(value: Any) -> Any:
    """A real collective does not count as a change in autograd's eyes."""
    return [_data(each) for each in value] if isinstance(value, list) else value.data


def _finished_work(result: Any) -> Any:
    """The fake backend's has no result, which DDP and its hooks wait for."""
    future = torch.futures.Future()
    future.set_result(mirror.listed(result))
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _kind(tensor: Any) -> object:
    return tensor.dtype, tensor.shape, _is_object()


def _is_object() -> bool:
    """Whether this tensor holds a pickle, or its size."""
    return any(name in _OBJECT_CALLS for name in mirror.stack())
