"""Figures that checks and reports both derive from an audit."""

import statistics
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from fp4audit.audit.model import ROLES, Audit, Gemm
from fp4audit.precision import is_low, nominal_speed

# The fewest measured steps from which a timing is judged.
FEWEST_TIMED_STEPS = 3
# Alone on a GPU, a GEMM's time spreads by 1-2%. On a shared one, the others' turns fall into it.
MOST_SPREAD = 0.08
# A pass leaves no more than this of a process's GEMM work unexplained.
MATERIAL_SHARE = 0.02


@dataclass(frozen=True)
class LayerCost:
    """One step's time in the quantized passes of a layer."""

    rank: int
    module: str
    gemms: list[Gemm]
    gemm_us: float
    quantize_us: float
    bf16_us: float
    measured: bool  # otherwise `bf16_us` assumes that the GEMMs reach their nominal speedup

    @property
    def speedup(self) -> float:
        return self.bf16_us / (self.gemm_us + self.quantize_us)

    @property
    def basis(self) -> str:
        return "measured" if self.measured else "estimated"


def by_rank(gemms: Iterable[Gemm]) -> dict[int, list[Gemm]]:
    grouped: dict[int, list[Gemm]] = defaultdict(list)
    for rank, rows in groupby(gemms, key=lambda gemm: gemm.rank):
        grouped[rank] += rows
    return grouped


def by_layer(gemms: Iterable[Gemm]) -> Iterator[tuple[int, str, list[Gemm]]]:
    for rank, rows in by_rank(gemms).items():
        modules: dict[str, list[Gemm]] = defaultdict(list)
        for gemm in rows:
            if gemm.module is not None:
                modules[gemm.module].append(gemm)
        yield from ((rank, module, members) for module, members in modules.items())


def timed_steps(audit: Audit) -> dict[int, int]:
    """The measured steps of each rank whose timings can be trusted."""
    gemms = by_rank(audit.gemms)
    return {
        rank.rank: rank.steps
        for rank in audit.ranks
        if rank.steps >= FEWEST_TIMED_STEPS and rank.busy_us and _is_steady(gemms[rank.rank])
    }


def _is_steady(gemms: list[Gemm]) -> bool:
    spread = sum(gemm.spread_us or 0 for gemm in gemms)
    return spread <= MOST_SPREAD * sum(gemm.gemm_us or 0 for gemm in gemms)


def layer_costs(audit: Audit, ranks: Container[int]) -> Iterator[LayerCost]:
    steps = {rank.rank: rank.steps or 1 for rank in audit.ranks}
    for rank, module, gemms in by_layer(gemm for gemm in audit.gemms if gemm.rank in ranks):
        low = [gemm for gemm in gemms if is_low(gemm.executed) and gemm.gemm_us]
        if low:
            bf16 = sum(
                g.calls * g.bf16_us if g.bf16_us else g.total_gemm_us * nominal_speed(g.executed)
                for g in low
            )
            per_step = steps.get(rank, 1)
            yield LayerCost(
                rank,
                module,
                low,
                gemm_us=sum(gemm.total_gemm_us for gemm in low) / per_step,
                quantize_us=sum(gemm.total_quantize_us for gemm in low) / per_step,
                bf16_us=bf16 / per_step,
                measured=all(gemm.bf16_us for gemm in low),
            )


def work_shares(gemms: list[Gemm]) -> list[float]:
    """Each row's share of the work: by shapes if all are known, else by time at nominal speed."""
    if all(gemm.flops for gemm in gemms):
        work = [float(gemm.calls * (gemm.flops or 0)) for gemm in gemms]
    else:
        work = [gemm.total_gemm_us * nominal_speed(gemm.executed) for gemm in gemms]
    total = sum(work)
    return [part / total if total else 1 / len(work) for part in work]


def precision_shares(audit: Audit) -> dict[str, float]:
    """The share of GEMM work in each precision, the largest first; the mean over ranks."""
    shares: dict[str, float] = defaultdict(float)
    ranks = by_rank(audit.gemms)
    for gemms in ranks.values():
        for gemm, share in zip(gemms, work_shares(gemms), strict=True):
            shares[gemm.executed] += share / len(ranks)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def step_times(audit: Audit, phase: str) -> dict[int, float]:
    """Each rank's median step in a phase."""
    durations: dict[int, list[float]] = defaultdict(list)
    for step in audit.steps:
        if step.phase == phase and step.duration_us:
            durations[step.rank].append(step.duration_us)
    return {rank: statistics.median(values) for rank, values in durations.items()}


def step_budget(audit: Audit, rank_number: int) -> dict[str, float]:
    """Where a step's time goes, by role and "idle"; of the whole trace where it has no steps.

    Where streams overlap, the roles share the GPU's busy time in proportion. Idle time is what
    an untraced step takes beyond that, because tracing itself slows the host.
    """
    rank = next((rank for rank in audit.ranks if rank.rank == rank_number), None)
    totals = dict.fromkeys(ROLES, 0.0)
    for kernel in audit.kernels:
        if kernel.rank == rank_number:
            totals[kernel.role] += kernel.total_us
    if rank is None or not (total := sum(totals.values())):
        return {}
    steps = rank.steps or 1
    busy = (rank.busy_us or total) / steps
    whole = step_times(audit, "untraced").get(rank_number) or (rank.window_us or 0) / steps
    return {role: busy * time / total for role, time in totals.items()} | {
        "idle": max(whole - busy, 0.0)
    }
