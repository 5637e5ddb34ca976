"""Megatron-Bridge: its saves, transports and ending. Its precision is read in Megatron-Core."""

import sys
import weakref
from traceback import walk_stack
from typing import Any

from ..adapter import Adapter, Hook
from ..ending import has_ended
from ..patching import Call, substitute
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver
from ..record import Record
from ..rehearsal.transports import replace
from .megatron import replacements, skip_loading

_TRAINING = "megatron.bridge.training"
_CONVERTERS = {"save_megatron_model", "save_megatron_mimo_model"}


def _attach_ending(_probe: Any, module: Any) -> None:
    """Bridge takes any SystemExit for a failure: it logs that, and aborts its peers' groups."""
    import logging  # not before the job does

    logging.getLogger(module.__name__).addFilter(lambda _record: not has_ended())
    substitute(f"{module.__name__}:_maybe_destroy_process_group", _unless_ended)


def _attach_state(probe: Any, module: Any) -> None:
    """Count steps as Bridge does. Loading a model may make a state of its own."""
    states: weakref.WeakSet[Any] = weakref.WeakSet()
    probe.step_hooks.observe(module.GlobalState, "__init__", lambda x, *_, **__: states.add(x))
    probe.step_counters.insert(0, lambda: max(each.train_state.step for each in states) + 1)


def _unless_ended(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if has_ended() else original(*args, **kwargs)


def _converts_locally(call: Call) -> bool:
    """Whether the job imports its first weights from another format, to train from those."""
    callers = {frame.f_code.co_name for frame, _ in walk_stack(sys._getframe())}
    return bool(callers & _CONVERTERS) and not is_remote(call["state"].cfg.checkpoint.save)


def _do_without_peers(record: Record) -> None:
    # By now Bridge has written comm_overlap into the model, as far as it applies.
    def validating(validate: Any, config: Any) -> Any:
        replace(record, [config.model, config.ddp, config.dist], replacements(config.model))
        return validate(config)

    substitute(f"{_TRAINING}.config:ConfigContainer.validate", validating)
    # Both resuming and PEFT's loading of its base come here.
    load = f"{_TRAINING}.checkpointing:_load_checkpoint_from_path"
    skip_loading(record, load, "Megatron-Bridge's checkpoint load")


_CHECKPOINT = Saver(
    "Megatron-Bridge's checkpoint",
    # The second also leads to a job's own checkpoint manager.
    (f"{_TRAINING}.checkpointing:save_checkpoint", f"{_TRAINING}.train:save_checkpoint_and_time"),
    may_write=_converts_locally,
    needs_peers=True,
)
ADAPTER = Adapter(
    ("megatron.bridge",),
    hooks=(
        Hook([f"{_TRAINING}.pretrain"], _attach_ending),
        Hook([f"{_TRAINING}.state"], _attach_state),
    ),
    savers=[_CHECKPOINT],
    do_without_peers=_do_without_peers,
)
