"""How long each rank's step takes, whose times can be trusted, and which rank is the busiest."""

import statistics
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from fp4audit.audit.model import Audit, Gemm, Rank
from fp4audit.figures.costs import by_rank

# The fewest measured steps from which a timing is judged.
FEWEST_TIMED_STEPS = 3
# Alone on a GPU, a GEMM's time spreads by 1-2%. On a shared one, the others' turns fall into it.
MOST_SPREAD = 0.08
# What a step differs by between runs once the GPU idles for this share of it.
_HOST_DRIFT, _HOST_BOUND_SHARE = 0.05, 0.2


def step_times(audit: Audit, phase: str) -> dict[int, float]:
    """Each rank's median step in a phase. A rehearsal waits for no peer, so its kernels count."""
    if audit.rehearsal:
        return {rank.rank: rank.step_busy_us for rank in audit.ranks if rank.steps and rank.busy_us}
    return {rank: statistics.median(own) for rank, own in _durations(audit, phase).items()}


def step_spreads(audit: Audit, phase: str) -> dict[int, float]:
    """How far each rank's median step may be off either way, as a share of it.

    It reaches over the middle 80% of the steps. Where the GPU waits for the host it is wider,
    since the host's pace differs from run to run by more than one run shows.
    """
    busy = {rank.rank: rank.step_busy_us for rank in audit.ranks if rank.busy_us}
    spreads = {}
    for rank, own in {} if audit.rehearsal else _durations(audit, phase).items():
        median, outer = statistics.median(own), len(own) // 10
        own.sort()
        seen = (own[-1 - outer] - own[outer]) / 2 / median
        idle_share = 1 - busy.get(rank, median) / median
        drift = _HOST_DRIFT * min(idle_share / _HOST_BOUND_SHARE, 1)
        if idle_share >= _HOST_BOUND_SHARE and not outer:  # a few steps show less of it
            drift *= 2
        spreads[rank] = max(seen, drift)
    return spreads


def _durations(audit: Audit, phase: str) -> dict[int, list[float]]:
    durations: dict[int, list[float]] = defaultdict(list)
    for step in audit.steps:
        if step.phase == phase and step.duration_us:
            durations[step.rank].append(step.duration_us)
    return durations


def timed_steps(audit: Audit, gemms: Mapping[int, list[Gemm]] | None = None) -> dict[int, int]:
    """The measured steps of each rank whose timings can be trusted."""
    gemms = gemms or by_rank(audit.gemms)
    return {
        rank.rank: rank.steps
        for rank in audit.ranks
        if rank.steps >= FEWEST_TIMED_STEPS
        and rank.busy_us
        and not rank.shares_gpu
        and _is_steady(gemms.get(rank.rank, []))
    }


def busiest_rank(audit: Audit, timed: Container[int], among: Sequence[Rank] = ()) -> Rank:
    """The rank that computes the longest in a step. The others wait for it in their collectives.

    A shared GPU stretches kernels, so the ranks in `timed` come first. Of no ranks it is rank 0.
    """
    computing_us: dict[int, float] = defaultdict(float)
    for kernel in audit.kernels:
        if kernel.role != "communication":
            computing_us[kernel.rank] += kernel.total_us
    return max(
        among or audit.ranks,
        key=lambda rank: (rank.rank in timed, computing_us[rank.rank] / (rank.steps or 1)),
        default=Rank(0),
    )


def _is_steady(gemms: list[Gemm]) -> bool:
    spread = sum([gemm.spread_us or 0 for gemm in gemms])
    return spread <= MOST_SPREAD * sum([gemm.gemm_us or 0 for gemm in gemms])
