"""Starts each interpreter of the job as the rank in turn, and has torchrun start only one."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..patching import substitute
from ..plan import Plan

_RANKS_OF_A_NODE = "FP4AUDIT_RANKS_OF_A_NODE"
_SCHEDULERS = (("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))

# Whether this process is torchrun, whose own store is real.
is_launcher = False


def assume_rank(plan: Plan) -> None:
    """Not in the shell's environment: a wrapper may take RANK and WORLD_SIZE for the node's."""
    present = [pair for pair in _SCHEDULERS if pair[0] in os.environ]
    for rank, world_size in (("RANK", "WORLD_SIZE"), *present):
        os.environ.update({rank: str(plan.rank), world_size: str(plan.world_size)})
    os.environ.update(LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
    # A job may shape its mesh by this.
    if ranks := os.environ.get(_RANKS_OF_A_NODE):
        os.environ["LOCAL_WORLD_SIZE"] = ranks
    os.environ.setdefault("LOCAL_WORLD_SIZE", "1")
    os.environ.setdefault("MASTER_PORT", "29500")
    substitute("torch.distributed.launcher.api:launch_agent", _launch_one)


def share_bytecode(plan: Plan) -> None:
    """Many containers hold none and can keep none, so every turn would compile torch anew."""
    spec = find_spec("torch")
    if not (plan.mail and spec and spec.origin and spec.cached) or Path(spec.cached).exists():
        return
    if sys.dont_write_bytecode or not os.access(Path(spec.origin).parent, os.W_OK):
        sys.pycache_prefix, sys.dont_write_bytecode = str(Path(plan.mail, "__pycache__")), False


def _launch_one(launch: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    global is_launcher
    is_launcher = True
    os.environ[_RANKS_OF_A_NODE] = str(config.nproc_per_node)
    config.min_nodes = config.max_nodes = config.nproc_per_node = 1
    config.max_restarts = 0
    config.rdzv_backend, config.rdzv_configs = "c10d", {"is_host": True}
    config.rdzv_endpoint, config.local_addr = "127.0.0.1:0", "127.0.0.1"
    return launch(config, *args, **kwargs)
