"""Asks the profiler which kernels timed work really launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The kernel of torch.cuda._sleep. It parts one piece of work from the next in the trace.
_DIVIDER = "spin_kernel"
_DIVIDER_CYCLES = 1000
# The profiler may drop what runs at the very edges of its window.
_MARGIN_CYCLES = 10_000_000


def launched_kernels(work: Sequence[Callable[[], object]]) -> list[list[str]]:
    """For each function, its kernels' names, the slowest first. Raises if the trace has gaps."""
    with torch.autograd.profiler.profile(use_kineto=True, use_device="cuda", use_cpu=False) as run:
        torch.cuda._sleep(_MARGIN_CYCLES)
        for function in work:
            torch.cuda._sleep(_DIVIDER_CYCLES)
            function()
        torch.cuda._sleep(_MARGIN_CYCLES)
        torch.cuda.synchronize()
    on_gpu = [e for e in run.kineto_results.events() if e.device_type().name == "CUDA"]
    groups: list[list[Any]] = []
    for event in sorted(on_gpu, key=lambda event: event.start_ns()):
        if _DIVIDER in event.name():
            groups.append([])
        elif groups:
            groups[-1].append(event)
    groups = [group for group in groups if group]
    if len(groups) != len(work):
        raise RuntimeError(f"the profiler recorded {len(groups)} of {len(work)} calls")
    return [[e.name() for e in sorted(group, key=lambda e: -e.duration_ns())] for group in groups]
