"""Puts every process group on torch's fake backend, and notices a job that is on it already."""

import inspect
from importlib import import_module
from typing import Any

import torch

from ..core import Probe
from ..events import Rehearsing, Stages
from ..patching import After, lasting, substitute
from . import refusals, saves
from .peers import Peers

_C10D = "torch.distributed.distributed_c10d"
_FAKE = "fake"
_MEGATRON_PIPELINE = "PIPELINE_MODEL_PARALLEL_GROUP"


def attach(probe: Probe, _torch: Any) -> None:
    if not (distributed := torch.distributed).is_available():
        return
    c10d = distributed.distributed_c10d
    if probe.plan.rank is not None:
        _Groups(probe, c10d)
        return

    def initializing(backend: Any = None, *_: Any, **__: Any) -> After | None:
        return recognise if _FAKE in str(backend) and not recognised else None

    def recognise(_result: Any) -> None:
        if c10d.is_initialized() and c10d.get_world_size() > 1:
            recognised.append(_Groups(probe, c10d))
            recognised[0].begin()
            saves.do_without_peers(probe.plan, probe.record, probe.frameworks)
            refusals.refuse_real_peers(probe.record, probe.frameworks)

    recognised: list[_Groups] = []
    probe.step_hooks.observe(c10d, "init_process_group", initializing, everywhere=True)


class _Groups:
    def __init__(self, probe: Probe, c10d: Any) -> None:
        self._probe, self._plan, self._c10d = probe, probe.plan, c10d
        self._peers: Peers | None = None
        substitute(f"{_C10D}:_new_process_group_helper", self._new_group)
        substitute(f"{_C10D}:_store_based_barrier", lambda *_, **__: None)
        substitute("torch.distributed.pipelining.stage:PipelineStage._recv_meta", _receive_shapes)
        lasting.replace(c10d, "rendezvous", lambda _original: self._rendezvous)

    def begin(self) -> None:
        self._peers = self._peers or Peers(self._probe)
        self._probe.record.is_rehearsal = True
        self._probe.record.write(Rehearsing())

    def _rendezvous(self, _url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Any:
        rank = self._plan.rank if rank == -1 else rank  # type: ignore[assignment]
        size = self._plan.world_size if world_size == -1 else world_size
        yield torch.distributed.HashStore(), rank, size

    def _new_group(self, create: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs).arguments
        backend, ranks = call["backend"], call["global_ranks_in_group"]
        if not ranks and self._plan.rank is not None:
            self._assume_rank(call)
        import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
        # Options and a bound device would lead to calls that only NCCL has.
        call |= dict.fromkeys(call.keys() & {"backend_options", "pg_options", "device_id"})
        group, store = create(**call | {"backend": self._c10d.Backend(_FAKE)})
        if store is not None:
            # Libraries choose their paths by the backend's name.
            self._c10d._world.pg_map[group] = (backend, store)
            self.begin()
            if call.get("group_desc") == _MEGATRON_PIPELINE:
                self._probe.record.write(Stages(list(ranks), True))
        return group, store

    def _assume_rank(self, call: dict[str, Any]) -> None:
        plan, (rank, size) = self._plan, (call["group_rank"], call["group_size"])
        # A job's own dry run is always rank 0.
        if size not in (-1, plan.world_size) or (
            rank not in (-1, plan.rank) and call["backend"] != _FAKE
        ):
            refusals.refuse(
                self._probe.record,
                f"it makes itself rank {rank} of {size}, not {plan.rank} of {plan.world_size}",
                "Start one process, which takes its place from RANK and WORLD_SIZE.",
            )
        call.update(group_rank=plan.rank, group_size=plan.world_size, store=_usable(call["store"]))


def _usable(store: Any) -> Any:
    return torch.distributed.HashStore() if type(store) is torch.distributed.Store else store


def _receive_shapes(receive: Any, stage: Any, src_stage: int) -> Any:
    """The next stage has not run yet, but its gradients have the shapes of this one's outputs."""
    if src_stage < stage.stage_index:
        return receive(stage, src_stage)
    module = import_module("torch.distributed.pipelining.stage")
    return module._StageBackwardMeta(module._derive_grad_metas(stage._stage_meta.outputs))
