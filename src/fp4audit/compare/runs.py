"""The rank of each audit that a comparison looks at."""

from dataclasses import dataclass

from fp4audit.audit.model import Audit, Gemm, Rank
from fp4audit.figures.ranks import busiest_rank, step_spreads, step_times, timed_steps


@dataclass(frozen=True)
class View:
    """One rank of a run."""

    name: str
    audit: Audit
    rank: Rank
    gemms: list[Gemm]
    step_us: float | None
    step_spread: float | None
    is_steady: bool

    @property
    def steps(self) -> int:
        return self.rank.steps or 1


def views(base: tuple[str, Audit], candidate: tuple[str, Audit]) -> tuple[View, View, str]:
    """The same rank of both runs where they share one, and the phase whose steps are timed."""
    (_, first), (_, second) = base, candidate
    numbers = {rank.rank for rank in first.ranks}
    shared = [rank for rank in second.ranks if rank.rank in numbers]
    later = busiest_rank(second, timed_steps(second), shared)
    twins = [rank for rank in first.ranks if rank.rank == later.rank]
    earlier = busiest_rank(first, timed_steps(first), twins)
    # Tracing slows the host, so a traced step is never set against an untraced one.
    pairs = ((first, earlier), (second, later))
    has_untraced = all(rank.rank in step_times(audit, "untraced") for audit, rank in pairs)
    phase = "untraced" if has_untraced else "measured"
    return _view(*base, earlier, phase), _view(*candidate, later, phase), phase


def _view(name: str, audit: Audit, rank: Rank, phase: str) -> View:
    is_shared = any(each.shares_gpu for each in audit.ranks)
    return View(
        name,
        audit,
        rank,
        gemms=[gemm for gemm in audit.gemms if gemm.rank == rank.rank],
        step_us=None if is_shared else step_times(audit, phase).get(rank.rank),
        step_spread=None if is_shared else step_spreads(audit, phase).get(rank.rank),
        is_steady=rank.rank in timed_steps(audit),
    )
