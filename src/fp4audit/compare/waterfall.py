"""Where the speedup went: from the GEMM kernels' gain down to the step's."""

from collections import defaultdict
from collections.abc import Callable

from fp4audit.audit.model import Gemm
from fp4audit.compare.results import StepPart
from fp4audit.compare.runs import View
from fp4audit.figures.budget import step_budget
from fp4audit.precision import is_low

_TITLES = {
    "kernels": "GEMMs in low precision",
    "quantization": "quantization",
    "high-precision": "GEMMs left in high precision",
    "other": "other work",
    "idle": "idle",
}
_OTHER_WORK = {
    "attention": "attention",
    "communication": "communication",
    "optimizer": "optimizer",
    "other": "elementwise and the rest",
}


def waterfall(base: View, candidate: View, is_same_work: bool) -> list[StepPart]:
    before, after = _parts(base, candidate), _parts(candidate, base)
    if not (before and after):
        return []
    parts, base_sum, candidate_sum = [], 0.0, 0.0
    for key, title in _TITLES.items():
        base_sum += before[key]
        candidate_sum += after[key]
        so_far = base_sum / candidate_sum if is_same_work and base_sum and candidate_sum else None
        split = _other_work(before, after) if key == "other" else ()
        parts.append(StepPart(key, title, before[key], after[key], so_far, split))
    return parts


def _other_work(before: dict[str, float], after: dict[str, float]) -> tuple[StepPart, ...]:
    parts = (
        StepPart(role, title, before[f"other {role}"], after[f"other {role}"], None)
        for role, title in _OTHER_WORK.items()
    )
    return tuple(part for part in parts if part.base_us or part.candidate_us)


def _parts(run: View, other: View) -> dict[str, float]:
    """A run's whole step, in parts. A GEMM is among the low ones if it ran low in either run."""
    budget = step_budget(run.audit, run.rank.rank)
    budget.pop("idle", None)
    if not (run.step_us and run.rank.steps and (busy := sum(budget.values()))):
        return {}
    # Kernels are timed in other steps than the step is, and may add up to a little more.
    scale = min(run.step_us / busy, 1.0)
    gemm_us, quantization_us = scale * budget["gemm"], scale * budget["quantization"]
    ran_low_there = _ran_low(other.gemms)
    low = sum(g.total_gemm_us for g in run.gemms if is_low(g.executed) or ran_low_there(g))
    low_share = low / sum(gemm.total_gemm_us for gemm in run.gemms) if low else 0.0
    return {
        "kernels": gemm_us * low_share,
        "quantization": quantization_us,
        "high-precision": gemm_us * (1 - low_share),
        "other": scale * busy - gemm_us - quantization_us,
        "idle": max(run.step_us - busy, 0.0),
    } | {f"other {role}": scale * budget[role] for role in _OTHER_WORK}


def _ran_low(gemms: list[Gemm]) -> Callable[[Gemm], bool]:
    """Finds a GEMM's counterpart by its layer, or by its shape where conversion renamed that."""
    by_layer: dict[tuple[object, ...], list[bool]] = defaultdict(list)
    by_shape: dict[tuple[object, ...], list[bool]] = defaultdict(list)
    for gemm in gemms:
        if gemm.module is not None:
            by_layer[gemm.module, gemm.pass_].append(is_low(gemm.executed))
            by_shape[gemm.forward_shape, gemm.pass_].append(is_low(gemm.executed))

    def ran_low(gemm: Gemm) -> bool:
        same_layer = by_layer.get((gemm.module, gemm.pass_))
        return any(same_layer or by_shape.get((gemm.forward_shape, gemm.pass_), []))

    return ran_low
