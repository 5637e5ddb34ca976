"""Stops a rehearsal at whatever needs a real peer, before it can hang."""

import functools
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from ..adapter import Adapter, way_out
from ..events import Refusal
from ..patching import substitute
from ..record import Record
from . import launch

_SYMMETRIC = ("symmetric memory", "symmetric memory")
_MEGAKERNEL = ("a megakernel for experts", "megakernel")
# The call that sets up a transport outside torch.distributed's groups, its name, and its topic
# among an adapter's `ways_out`.
_TRANSPORTS = {
    "transformer_engine.pytorch.module.base:initialize_ub": ("TE's userbuffers", "userbuffers"),
    "transformer_engine.pytorch.ep:ep_bootstrap": ("TE's expert transport", "experts"),
    "deep_ep:Buffer.__init__": ("DeepEP", "experts"),
    "deep_ep:ElasticBuffer.__init__": ("DeepEP", "experts"),
    # Megatron calls it first, and it reads NCCL's communicator.
    "deep_ep:ElasticBuffer.get_buffer_size_hint": ("DeepEP", "experts"),
    "deep_ep:HybridEPBuffer.__init__": ("HybridEP", "experts"),
    "megatron.core.transformer.moe.megakernel:build_megakernel_backend": _MEGAKERNEL,
    "dist_moe:create_context": ("Dist-MoE", "dist-moe"),
    "torch.distributed._symmetric_memory:rendezvous": _SYMMETRIC,
    "torch.distributed._symmetric_memory:get_symm_mem_workspace": _SYMMETRIC,
    "megatron.core.nccl_allocator:init": ("NCCL's registered buffers", "registered buffers"),
    "torch.distributed.rpc:init_rpc": ("torch's RPC", "rpc"),
    "torchcomms:new_comm": ("torchcomms", "torchcomms"),
    "torchft.manager:Manager.__init__": ("torchft", "torchft"),
}
# Another thread or a child of the job may yet set a key.
_STORE_PATIENCE_S = 5


def refuse(record: Record, message: str, fix: str, needs_rank: int | None = None) -> NoReturn:
    """`check` ends the job. If this raised, a launcher would go on or start it again."""
    with suppress(ValueError):  # off the main thread
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    record.write(Refusal(message, fix, needs_rank))
    record.wait_for("never")
    os._exit(1)


def refuse_real_peers(record: Record, frameworks: Sequence[Adapter]) -> None:
    def transport(name: str, topic: str, /, *_: Any, **__: Any) -> None:
        way = way_out(frameworks, topic)
        fix = f"Rehearse without it: {way}." if way else "Rehearse without it."
        refuse(record, f"it uses {name}, which cannot work without real peers", fix)

    for target, (name, topic) in _TRANSPORTS.items():
        substitute(target, functools.partial(transport, name, topic))
    substitute("torch.distributed:TCPStore.__init__", _local_store)
    for name in ("get", "wait", "multi_get"):
        substitute(f"torch.distributed:Store.{name}", functools.partial(_awaiting, record))


def _local_store(init: Any, store: Any, *args: Any, **kwargs: Any) -> None:
    """A server that waits for nobody, whichever host the job names."""
    if launch.is_launcher:
        init(store, *args, **kwargs)
    else:
        init(store, "127.0.0.1", 0, None, True, timedelta(seconds=60), False)


def _awaiting(record: Record, original: Any, store: Any, *args: Any, **kwargs: Any) -> Any:
    wanted: Any = args[0] if args else kwargs.get("keys", kwargs.get("key"))
    keys = [wanted] if isinstance(wanted, str) else list(wanted)
    deadline = time.monotonic() + _STORE_PATIENCE_S
    while not (launch.is_launcher or store.check(keys)):
        if time.monotonic() > deadline:
            refuse(
                record,
                "it waits for another rank to set a key in a torch.distributed store",
                "Exchange that value with a collective, or skip the wait when rehearsing.",
            )
        time.sleep(0.05)
    return original(store, *args, **kwargs)
