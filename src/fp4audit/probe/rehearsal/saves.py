"""Lets a rank save and load without its peers, mostly by skipping that."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..adapter import Adapter
from ..patching import substitute
from ..plan import Plan
from ..protection.savers import DCP, SAVERS
from ..protection.skipping import skip
from ..record import Record

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer"


def do_without_peers(plan: Plan, record: Record, frameworks: Sequence[Adapter]) -> None:
    for framework in frameworks:
        framework.do_without_peers(record)
    substitute(f"{DCP}.state_dict_loader:load", _load_alone)
    substitute(f"{_ZERO}.consolidate_state_dict", lambda *_, **__: None)
    substitute(f"{_ZERO}.state_dict", lambda _original, optimizer: optimizer.optim.state_dict())
    savers = [*SAVERS, *(saver for framework in frameworks for saver in framework.savers)]
    collective = (saver for saver in savers if saver.needs_peers)
    skip([replace(saver, may_write=lambda _call: False) for saver in collective], plan, record)


def _load_alone(load: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank can read its own shards without a plan from rank 0."""
    alone = {"no_dist": True} if "no_dist" in inspect.signature(load).parameters else {}
    return load(*args, **kwargs | alone)
