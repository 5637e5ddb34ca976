"""Where the GPU waited for the host."""

import numpy as np

from fp4audit.attribution.calls import Attribution
from fp4audit.audit.model import ROLES, Rank
from fp4audit.readers.trace import Trace

# About as long as the host takes from one launch to the next.
_LEAST_LEAD_NS = 100_000


def add_waiting(rank: Rank, trace: Trace, found: Attribution) -> None:
    """Measures late launches: those that find the GPU with next to nothing left to run."""
    kernels = trace.kernels
    order = np.argsort(kernels.start[found.kernels], kind="stable")
    own, roles = found.kernels[order], found.roles[order][1:]
    is_gemm, is_cast = roles == ROLES.index("gemm"), roles == ROLES.index("quantization")
    free_at = np.maximum.accumulate(kernels.end[own])[:-1]
    is_late = kernels.launched[own][1:] > free_at - _LEAST_LEAD_NS
    idle = np.maximum(kernels.start[own][1:] - free_at, 0)
    if idle.any() and is_gemm.any():
        rank.late_launch_share = round(float(is_late[is_gemm].mean()), 4)
        rank.cast_idle_share = round(float(idle[is_cast].sum() / idle.sum()), 4)
