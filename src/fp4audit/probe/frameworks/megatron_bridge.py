"""Megatron-Bridge: its saves and its ending. Its precision is read from Megatron-Core's config."""

import logging
import sys
from traceback import walk_stack
from typing import Any

from ..adapter import Adapter, Hook
from ..ending import has_ended
from ..patching import Call, substitute
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver

_TRAINING = "megatron.bridge.training"
_CONVERTERS = {"save_megatron_model", "save_megatron_mimo_model"}


def _attach_ending(_probe: Any, module: Any) -> None:
    """Bridge takes any SystemExit for a failure: it logs that, and aborts its peers' groups."""
    logging.getLogger(module.__name__).addFilter(lambda _record: not has_ended())
    substitute(f"{module.__name__}:_maybe_destroy_process_group", _unless_ended)


def _unless_ended(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if has_ended() else original(*args, **kwargs)


def _converts_locally(call: Call) -> bool:
    """Whether the job imports its first weights from another format, to train from those."""
    callers = {frame.f_code.co_name for frame, _ in walk_stack(sys._getframe())}
    return bool(callers & _CONVERTERS) and not is_remote(call["state"].cfg.checkpoint.save)


_CHECKPOINT = Saver(
    "Megatron-Bridge's checkpoint",
    # The second also leads to a job's own checkpoint manager.
    (f"{_TRAINING}.checkpointing:save_checkpoint", f"{_TRAINING}.train:save_checkpoint_and_time"),
    may_write=_converts_locally,
    needs_peers=True,
)
ADAPTER = Adapter(
    ("megatron.bridge",),
    hooks=(Hook([f"{_TRAINING}.pretrain"], _attach_ending),),
    savers=[_CHECKPOINT],
    ways_out={
        "userbuffers": "set Bridge's comm_overlap.tp_comm_overlap=false",
        "experts": "set Bridge's model.moe_token_dispatcher_type=alltoall and "
        "model.moe_flex_dispatcher_backend=null",
        "registered buffers": "set Bridge's ddp.nccl_ub=false",
    },
)
