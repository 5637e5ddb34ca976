"""How much of the GPU's memory the probe may take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# What must be free beyond the job's own peak: a share of that, and room for one comparison.
_SPARE_SHARE, _SPARE_BYTES = 0.03, 256 << 20
_SHARE_FOR_GRAPHS = 0.25  # of all that is spare
_own_peaks: dict[int, int] = {}  # the job's, for as long as torch's stays where a window left it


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


def room_for_graphs(for_samples: float | None) -> float:
    """More, where it is spare: a pipeline has graphs for each microbatch, and all keep samples."""
    return max(for_samples, _SHARE_FOR_GRAPHS * spare_bytes()) if for_samples else 0.0


@contextmanager
def not_the_jobs() -> Iterator[None]:
    """Encloses a window, so that what its samples add to torch's peak leaves later ones room."""
    own = _peak()
    try:
        yield
    finally:
        _own_peaks.clear()
        _own_peaks[_torchs_peak()] = own


def _peak() -> int:
    return _own_peaks.get(peak := _torchs_peak(), peak)


def _torchs_peak() -> int:
    return int(torch.cuda.max_memory_allocated()) if torch.cuda.is_initialized() else 0
