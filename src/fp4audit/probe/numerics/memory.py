"""How much of the GPU's memory the probe may take."""

import math

import torch

# What must be free beyond the job's own peak: a share of that, and room for one comparison.
_SPARE_SHARE, _SPARE_BYTES = 0.03, 256 << 20


def spare_bytes() -> float:
    """What the job leaves unused at its peak."""
    if not torch.cuda.is_initialized():
        return math.inf
    free, total = torch.cuda.mem_get_info()
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)()
    return float(min(free + torch.cuda.memory_reserved(), allowed) - _peak())


def room_for_samples() -> float | None:
    """In bytes, or None if they are not free."""
    wanted = _SPARE_BYTES + _SPARE_SHARE * _peak()
    return wanted if spare_bytes() > wanted else None


def _peak() -> int:
    return int(torch.cuda.max_memory_allocated()) if torch.cuda.is_initialized() else 0
