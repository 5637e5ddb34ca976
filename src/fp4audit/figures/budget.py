"""Where a step's time goes."""

from functools import cache
from typing import NamedTuple

from fp4audit.audit.model import ROLES, Audit, Kernel
from fp4audit.figures.ranks import step_times
from fp4audit.kernels.classifier import Classifier


class KernelTime(NamedTuple):
    """What a kernel adds to one step."""

    kernel: Kernel
    role: str  # a cast is quantization, wherever it runs
    us: float

    @property
    def is_cast_in_optimizer(self) -> bool:
        return self.role != self.kernel.role


def kernel_times(audit: Audit, rank_number: int) -> list[KernelTime]:
    """Each kernel's time in a step, or in a trace without steps, the longest first.

    Communication counts only while nothing else runs. Other kernels that overlap, and all of an
    audit without exposed times, share the GPU's busy time in proportion.
    """
    rank = next((rank for rank in audit.ranks if rank.rank == rank_number), None)
    own = [kernel for kernel in audit.kernels if kernel.rank == rank_number]
    times = [kernel.total_us if kernel.exposed_us is None else kernel.exposed_us for kernel in own]
    if rank is None or not (total := sum(times)):
        return []
    scale = (rank.busy_us or total) / total / (rank.steps or 1)
    found = (KernelTime(k, _role(k), scale * time) for k, time in zip(own, times, strict=True))
    return sorted(found, key=lambda each: -each.us)


def step_budget(audit: Audit, rank_number: int) -> dict[str, float]:
    """The kernels' times by role, and "idle".

    Idle time is what an untraced step takes beyond its kernels, because tracing slows the host.
    """
    if not (times := kernel_times(audit, rank_number)):
        return {}
    totals = dict.fromkeys(ROLES, 0.0)
    for each in times:
        totals[each.role] += each.us
    rank = next(rank for rank in audit.ranks if rank.rank == rank_number)
    traced = (rank.window_us or 0) / (rank.steps or 1)
    whole = step_times(audit, "untraced").get(rank_number) or traced
    return totals | {"idle": max(whole - sum(totals.values()), 0.0)}


def _role(kernel: Kernel) -> str:
    return "quantization" if kernel.role == "optimizer" and _is_cast(kernel.name) else kernel.role


@cache
def _is_cast(name: str) -> bool:
    return Classifier.built_in(name).role == "quantization"
