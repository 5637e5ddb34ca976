"""How much of a step is lost to GEMMs that ran above their requested precision."""

from fp4audit.audit.model import Audit, Gemm
from fp4audit.figures.costs import peak_speed
from fp4audit.figures.ranks import step_times
from fp4audit.precision import falls_short, lowest
from fp4audit.wording import duration

# Of a nominal speedup, about this much is left after quantization.
_REALISED_SPEEDUP = 0.8


def fallback_cost(
    audit: Audit, gemms: list[Gemm], requested: str, timed: dict[int, int]
) -> tuple[float, str | None]:
    """What these GEMMs cost their first rank, and that in words. `timed` has the steady ranks."""
    rank = gemms[0].rank
    step = step_times(audit, "measured").get(rank)
    steps = timed.get(rank)
    if not (step and steps):
        return 0.0, None
    lost, basis = lost_time(audit, gemms, requested, steps)
    if lost <= 0:
        return 0.0, f"no time: {requested.upper()} would not be faster here ({basis})"
    return lost, f"about {duration(lost)} of a {duration(step)} step ({basis})"


def lost_time(audit: Audit, gemms: list[Gemm], requested: str, steps: int) -> tuple[float, str]:
    """The time lost in a step of their first rank, and whether that is measured or estimated."""
    rank = gemms[0].rank
    # A layer of the same shape that did run as requested shows what this one would take.
    peers = {
        (gemm.pass_, gemm.m, gemm.k, gemm.n): gemm.gemm_us + (gemm.quantize_us or 0)
        for gemm in audit.gemms
        if gemm.rank == rank and gemm.gemm_us and not falls_short(gemm.executed, requested)
    }
    # `quantized_us` was timed in the job's own lowest recipe, which may not be what is requested.
    is_timed_as_requested = (
        lowest({recipe.precision or "" for recipe in audit.recipes}) == requested
    )
    lost, basis = 0.0, "measured"
    for gemm in (gemm for gemm in gemms if gemm.rank == rank):
        now = (gemm.gemm_us or 0) + (gemm.quantize_us or 0)
        reference = gemm.quantized_us if is_timed_as_requested else None
        low = peers.get((gemm.base_pass, gemm.m, gemm.k, gemm.n), reference)
        if low is None:
            gpu = audit.run.gpu
            speedup = (
                peak_speed(requested, gpu) / peak_speed(gemm.executed, gpu) * _REALISED_SPEEDUP
            )
            low, basis = now / max(speedup, 1), "estimated"
        lost += gemm.calls * (now - low) / steps
    return lost, basis
