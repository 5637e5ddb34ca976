"""Maps of the precision that ran: layers by pass, and ranks."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from fp4audit.audit.model import Audit, Gemm
from fp4audit.precision import lowest
from fp4audit.render.html.charts import precision_colour
from fp4audit.render.html.heat_map import (
    NO_LAYER,
    ByPass,
    Cell,
    Grid,
    HeatMap,
    Line,
    LineGroup,
    map_of,
)
from fp4audit.render.marks import Mark, Marks, precision_name, urgency
from fp4audit.wording import duration, fold, some, spans

_RANKS_IN_A_ROW, _MOST_RANK_ROWS = 64, 32


@dataclass
class _Sighting:
    """The ranks on which one layer's pass ran in one precision."""

    example: Gemm
    mark: Mark | None
    ranks: list[int] = field(default_factory=list)


def layer_map(audit: Audit, marks: Marks) -> HeatMap | None:
    return map_of(_sightings(audit, marks), partial(_cell, has_ranks=len(audit.ranks) > 1))


def rank_map(audit: Audit, marks: Marks) -> HeatMap | None:
    ran: dict[int, set[str]] = defaultdict(set)
    marked: dict[int, list[Gemm]] = defaultdict(list)
    for gemm in audit.gemms:
        ran[gemm.rank].add(gemm.executed)
        if marks.of(gemm):
            marked[gemm.rank].append(gemm)
    ranks = sorted({*ran, *(rank.rank for rank in audit.ranks), *range(audit.run.world_size or 0)})
    if len(ranks) < 2:
        return None
    width = min(len(ranks), _RANKS_IN_A_ROW)
    rows = [ranks[at : at + width] for at in range(0, len(ranks), width)]
    shown = sorted(sorted(rows, key=marked.keys().isdisjoint)[:_MOST_RANK_ROWS])
    parts = []
    for row in shown:
        cells: list[Cell | None] = [_rank_cell(r, ran[r], marked.get(r), marks) for r in row]
        parts.append(LineGroup("", [Line(f"{row[0]}-{row[-1]}" if len(rows) > 1 else "", cells)]))
    columns = [str(rank) for rank in ranks] if len(rows) == 1 else [f"+{n}" for n in range(width)]
    return HeatMap([Grid("", columns, parts)], len(rows) - len(shown))


def _rank_cell(rank: int, ran: set[str], marked: list[Gemm] | None, marks: Marks) -> Cell:
    if marked:
        worst = max(marked, key=lambda gemm: urgency(marks.of(gemm)))
        precision, mark = worst.executed, marks.of(worst)
        layers = some(fold(g.module or NO_LAYER for g in marked if marks.of(g) == mark), 2)
        title = f"rank {rank}: {precision.upper()} in {layers}"
        return Cell(precision_colour(precision), title, precision.upper(), mark)
    if not ran:
        return Cell("missing", f"rank {rank}: no GEMM was reported", "missing")
    precision = lowest(ran) or min(ran)
    title = f"rank {rank}: {', '.join(sorted(ran)).upper()}"
    return Cell(precision_colour(precision), title, precision.upper())


def _sightings(audit: Audit, marks: Marks) -> dict[str | None, ByPass[_Sighting]]:
    seen: dict[tuple[str | None, str, str, Mark | None], _Sighting] = {}
    modules: dict[str | None, ByPass[_Sighting]] = defaultdict(dict)
    for gemm in audit.gemms:
        key = gemm.module, gemm.pass_, gemm.executed, marks.of(gemm)
        if key not in seen:
            seen[key] = _Sighting(gemm, key[-1])
            modules[gemm.module].setdefault(gemm.pass_, []).append(seen[key])
        seen[key].ranks.append(gemm.rank)
    return modules


def _cell(sightings: list[_Sighting], has_ranks: bool) -> Cell:
    sightings = sorted(
        sightings, key=lambda sighting: (-urgency(sighting.mark), -len(sighting.ranks))
    )
    gemm, mark = sightings[0].example, sightings[0].mark
    others = [each.example.executed for each in sightings if each.example.executed != gemm.executed]
    ways = some((_describe(sighting, has_ranks) for sighting in sightings), 3)
    return Cell(
        precision_colour(gemm.executed),
        f"{gemm.module or NO_LAYER}, {gemm.pass_.title()}: {ways}",
        precision_name(gemm),
        mark,
        precision_colour(others[0]) if others else None,
    )


def _describe(sighting: _Sighting, has_ranks: bool) -> str:
    gemm = sighting.example
    words = (
        gemm.executed.upper(),
        "by its operands" if gemm.inferred else None,
        f"({sighting.mark.name})" if sighting.mark else None,
        f"in {duration(gemm.gemm_us)}" if gemm.gemm_us else None,
        f"on rank {spans(sighting.ranks, 4)}" if has_ranks else None,
    )
    return " ".join(filter(None, words))
