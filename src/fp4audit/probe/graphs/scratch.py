"""The stream and the memory of the work that is added to a graph.

All graphs share that memory, so what is to outlast one replay must be made with `lasting`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from . import driver

T = TypeVar("T")


class _State:
    job_stream: Any = None  # while work is being added
    pool: Any = None
    uses = 0  # torch counts them
    has_released = False
    held: list[Any] = []  # noqa: RUF012


def is_in_use() -> bool:
    return _State.job_stream is not None


def lasting(make: Callable[[], T]) -> T:
    """Make tensors now and once, even amid work that a graph is to repeat."""
    if not is_in_use():
        return make()
    with torch.cuda.stream(_State.job_stream):
        _State.held.append(made := make())
    return made


@contextmanager
def in_use() -> Iterator[int]:
    """Turn to the scratch stream, and give its handle."""
    device, job_stream = torch.cuda.current_device(), torch.cuda.current_stream()
    if _State.pool is None and _State.has_released:
        torch.cuda.empty_cache()  # torch keeps a released pool's memory, and never uses it again
    with torch.cuda.stream(stream := _stream(device)):
        # cuBLAS cannot set itself up in a capture.
        torch.zeros(16, 16, device=device).matmul(torch.zeros(16, 16, device=device))
        _State.pool = _State.pool or torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentStreamToPool(device, _State.pool)
        _State.job_stream, _State.uses = job_stream, _State.uses + 1
        try:
            yield stream.cuda_stream
        finally:
            _State.job_stream = None
            torch._C._cuda_endAllocateToPool(device, _State.pool)


def release() -> None:
    """No graph has any of the added work any more."""
    for _ in range(_State.uses):
        torch._C._cuda_releasePool(torch.cuda.current_device(), _State.pool)
    _State.has_released |= _State.uses > 0
    _State.pool, _State.uses, _State.held = None, 0, []


@functools.cache
def _stream(device: int) -> Any:
    # Not one of torch's own, of which there are so few that the job may have the same.
    return torch.cuda.ExternalStream(driver.new_stream(), device)
