"""The layers whose precision or speed differs between two runs."""

from collections import defaultdict
from typing import NamedTuple

from fp4audit.audit.model import PASSES, Gemm
from fp4audit.compare.results import LayerChange
from fp4audit.compare.runs import View
from fp4audit.figures.costs import by_layer
from fp4audit.verdict.stack import Stack
from fp4audit.wording import split_index

# A power-capped card's clock alone moves a layer's time by up to a tenth from run to run.
_LEAST_RATIO = 1.15
_LEAST_STEP_SHARE = 0.001


class _Layer(NamedTuple):
    precision: str = "absent"
    us: float = 0.0  # in one step


def layer_changes(base: View, candidate: View, is_same_work: bool) -> list[LayerChange]:
    # A run without steps, such as a bare trace, would make every layer seem to have gone.
    if not all(run.audit.run.is_probed and run.rank.steps for run in (base, candidate)):
        return []
    # A compiler shares casts among layers, and another process stretches kernels.
    with_casts = not any(Stack(run.audit).has_compiled_casts for run in (base, candidate))
    is_fair = (
        is_same_work and with_casts and not (base.rank.shares_gpu or candidate.rank.shares_gpu)
    )
    before, after = _layers(base, with_casts), _layers(candidate, with_casts)
    can_time = is_fair and base.is_steady and candidate.is_steady
    least_us = _LEAST_STEP_SHARE * (base.step_us or 0)
    alike: dict[tuple[object, ...], list[tuple[str, _Layer, _Layer]]] = defaultdict(list)
    for module in before | after:
        old, new = before.get(module, _Layer()), after.get(module, _Layer())
        faster, slower = sorted((old.us, new.us))
        changed_speed = can_time and slower > max(faster * _LEAST_RATIO, faster + least_us)
        if old.precision != new.precision or changed_speed:
            head, _, tail = split_index(module)
            direction = old.precision == new.precision and new.us > old.us
            alike[head, tail, old.precision, new.precision, direction].append((module, old, new))
    changes = []
    for members in alike.values():
        modules, olds, news = zip(*members, strict=True)
        base_us, candidate_us = sum(old.us for old in olds), sum(new.us for new in news)
        speedup = base_us / candidate_us if is_fair and base_us and candidate_us else None
        precisions = olds[0].precision, news[0].precision
        changes.append(
            LayerChange(modules, *precisions, base_us, candidate_us, speedup, with_casts)
        )
    return sorted(
        changes, key=lambda c: (not c.changed_precision, -abs(c.candidate_us - c.base_us))
    )


def _layers(run: View, with_casts: bool) -> dict[str, _Layer]:
    return {
        module: _Layer(
            _precision(gemms),
            sum(x.total_gemm_us + with_casts * x.total_quantize_us for x in gemms) / run.steps,
        )
        for _, module, gemms in by_layer(run.gemms)
    }


def _precision(gemms: list[Gemm]) -> str:
    ordered = sorted(gemms, key=lambda gemm: (PASSES.index(gemm.pass_), gemm.executed))
    names = (" ".join(filter(None, (gemm.executed.upper(), gemm.scaling))) for gemm in ordered)
    return " / ".join(dict.fromkeys(names))
