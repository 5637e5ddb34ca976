"""Chooses the layers to keep high within a budget of GEMM work."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from fp4audit.preview.results import Preview, PreviewedLayer, Survey
from fp4audit.wording import split_index

# So that a quarter of the work buys one of four equal layers.
_ROUNDING = 1e-9


def choose(survey: Survey, budget: float, by_blocks: bool = False) -> Preview:
    def unit_of(module: str) -> Hashable:
        stack, block, _ = split_index(module)
        return (stack, block) if by_blocks else module

    # Megatron cannot tell apart the layers that have one name in different pipeline stages.
    tied: dict[Hashable, list[PreviewedLayer]] = defaultdict(list)
    in_order: dict[Hashable, list[PreviewedLayer]] = defaultdict(list)
    for row in survey.candidates:
        tied[unit_of(row.path_in_stage)].append(row)
        in_order[unit_of(row.module)].append(row)
    units = [unit for unit in tied.values() if survey.impact_share(*unit)]

    def filled(
        order: Iterable[list[PreviewedLayer]], *, skipping: bool = True
    ) -> list[PreviewedLayer]:
        chosen: set[PreviewedLayer] = set()
        left = budget + _ROUNDING
        for unit in order:
            if (work := survey.work_share(*unit)) <= left:
                chosen.update(unit)
                left -= work
            elif not skipping:
                break
        return [row for row in survey.rows if row in chosen]

    # The first order alone lets a few small layers crowd out a large one that is worth more.
    by_value = sorted(units, key=lambda u: survey.work_share(*u) / survey.impact_share(*u))
    by_impact = sorted(units, key=lambda unit: -survey.impact_share(*unit))
    kept = max(filled(by_value), filled(by_impact), key=lambda rows: survey.impact_share(*rows))
    last = filled(reversed(in_order.values()), skipping=False)
    return Preview(survey, budget, kept, last)
