"""Lets a rank save and load without its peers, mostly by skipping that."""

import inspect
from dataclasses import replace
from typing import Any

from ..events import Plan
from ..patching import substitute
from ..protection.savers import DCP, savers
from ..protection.skipping import skip
from ..record import Record

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer"


def do_without_peers(plan: Plan, record: Record) -> None:
    def start_afresh(*_: Any, **__: Any) -> tuple[int, int]:
        record.note("Megatron's --load was skipped: it checks a checkpoint among all ranks.")
        return 0, 0  # the iteration, and the operations so far

    substitute("megatron.training.checkpointing:load_checkpoint", start_afresh)
    substitute(f"{DCP}.state_dict_loader:load", _load_alone)
    substitute(f"{_ZERO}.consolidate_state_dict", lambda *_, **__: None)
    substitute(f"{_ZERO}.state_dict", lambda _original, optimizer: optimizer.optim.state_dict())
    collective = (saver for saver in savers(lambda: plan.total_steps) if saver.needs_peers)
    skip([replace(saver, may_write=lambda _call: False) for saver in collective], plan, record)


def _load_alone(load: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank can read its own shards without a plan from rank 0."""
    alone = {"no_dist": True} if "no_dist" in inspect.signature(load).parameters else {}
    return load(*args, **kwargs | alone)
