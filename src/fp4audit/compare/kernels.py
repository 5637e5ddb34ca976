"""The kernels that grew, shrank, appeared or went. GEMMs are compared by layer instead."""

from collections import defaultdict

from fp4audit.compare.results import KernelChange
from fp4audit.compare.runs import View
from fp4audit.figures.budget import kernel_times
from fp4audit.kernels.families import kernel_family

# Clocks alone move a kernel by a tenth from run to run.
_LEAST_CHANGE, _LEAST_STEP_SHARE = 0.15, 0.003


def kernel_changes(base: View, candidate: View) -> list[KernelChange]:
    """Finds the kernels whose time changed, the largest change first."""
    if not all(run.step_us and run.rank.steps and run.rank.busy_us for run in (base, candidate)):
        return []
    before, after = _times(base), _times(candidate)
    least_us = _LEAST_STEP_SHARE * (base.step_us or 0)
    changes = (
        KernelChange(*key, before.get(key, 0.0), after.get(key, 0.0)) for key in before | after
    )
    material = (c for c in changes if abs(c.change_us) > max(least_us, _LEAST_CHANGE * c.base_us))
    return sorted(material, key=lambda change: -abs(change.change_us))


def _times(run: View) -> dict[tuple[str, str], float]:
    times: dict[tuple[str, str], float] = defaultdict(float)
    for each in kernel_times(run.audit, run.rank.rank):
        if each.role != "gemm":
            role = "cast in the optimizer" if each.is_cast_in_optimizer else each.role
            times[kernel_family(each.kernel.name), role] += each.us
    return times
