"""Where a step's time goes."""

from fp4audit.audit.model import ROLES, Audit
from fp4audit.costs import step_times


def step_budget(audit: Audit, rank_number: int) -> dict[str, float]:
    """Where a step's time goes, by role and "idle"; of the whole trace where it has no steps.

    Communication counts only while nothing else runs. Other kernels that overlap, and all of an
    audit without exposed times, share the GPU's busy time in proportion. Idle time is what an
    untraced step takes beyond that, because tracing itself slows the host.
    """
    rank = next((rank for rank in audit.ranks if rank.rank == rank_number), None)
    totals = dict.fromkeys(ROLES, 0.0)
    for kernel in audit.kernels:
        if kernel.rank == rank_number:
            exposed = kernel.exposed_us
            totals[kernel.role] += kernel.total_us if exposed is None else exposed
    if rank is None or not (total := sum(totals.values())):
        return {}
    steps = rank.steps or 1
    busy = (rank.busy_us or total) / steps
    whole = step_times(audit, "untraced").get(rank_number) or (rank.window_us or 0) / steps
    return {role: busy * time / total for role, time in totals.items()} | {
        "idle": max(whole - busy, 0.0)
    }
