"""Lays cells out by layer and pass, with a grid for each list of blocks."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

from fp4audit.audit.model import PASSES
from fp4audit.render.marks import Mark, urgency
from fp4audit.wording import INDEX, split_index

_MOST_COLUMNS, _MOST_LABELLED_COLUMNS, _MOST_AXIS_LABELS = 128, 12, 20
_MOST_PARTS, _MOST_GRIDS = 24, 16
NO_LAYER = "(no known layer)"
UNJUDGED = "missing"  # a colour


@dataclass(frozen=True)
class Cell:
    colour: str
    title: str
    text: str
    mark: Mark | None = None
    other_colour: str | None = None  # where calls or ranks differ


class Line(NamedTuple):
    label: str
    cells: list[Cell | None]


class LineGroup(NamedTuple):
    """The lines of one kind of layer."""

    label: str
    lines: list[Line]

    @property
    def urgency(self) -> int:
        return max(
            urgency(cell.mark if cell else None) for line in self.lines for cell in line.cells
        )


@dataclass
class Grid:
    title: str
    columns: list[str]
    parts: list[LineGroup]

    @property
    def is_dense(self) -> bool:
        return len(self.columns) > _MOST_LABELLED_COLUMNS

    @property
    def faulty_columns(self) -> set[int]:
        cells = (
            each for part in self.parts for line in part.lines for each in enumerate(line.cells)
        )
        return {at for at, cell in cells if cell and cell.mark and cell.mark.is_fault}

    @property
    def axis(self) -> list[tuple[int, str]]:
        """The columns that have room for a label."""
        least = len(self.columns) / _MOST_AXIS_LABELS
        return list(enumerate(self.columns))[:: next(n for n in (1, 2, 4, 8) if n >= least)]


@dataclass
class HeatMap:
    macro: ClassVar[str] = "heat_map"
    grids: list[Grid]
    hidden: int = 0  # rows
    names: dict[str, str] = field(default_factory=dict)  # of colours that are no precision

    @property
    def cells(self) -> list[Cell]:
        lines = (line for grid in self.grids for part in grid.parts for line in part.lines)
        return [cell for line in lines for cell in line.cells if cell]

    @property
    def legend(self) -> dict[str, str]:
        colours = (colour for cell in self.cells for colour in (cell.colour, cell.other_colour))
        return self.names or {colour: colour.upper() for colour in colours if colour}

    @property
    def marks(self) -> list[Mark]:
        return sorted({cell.mark for cell in self.cells if cell.mark})

    @property
    def has_split_cells(self) -> bool:
        return any(cell.other_colour for cell in self.cells)


Item = TypeVar("Item")
ByPass = dict[str, list[Item]]
# By the path after the block's number, and then by that number.
_Family = dict[str, dict[int, ByPass[Item]]]
_CellOf = Callable[[list[Item]], Cell]


def heat(value: float, steps: Sequence[float]) -> str:
    """Chooses the colour of a value by the steps that it has reached. There are four."""
    return f"heat{bisect(steps, value)}"


def heat_names(steps: Sequence[float], pattern: str) -> dict[str, str]:
    names = [*(f"under {pattern.format(step)}" for step in steps), "more"]
    return {f"heat{level}": name for level, name in enumerate(names)} | {UNJUDGED: "unjudged"}


def map_of(
    modules: dict[str | None, ByPass[Item]],
    cell: _CellOf[Item],
    names: dict[str, str] | None = None,
) -> HeatMap | None:
    """Makes a grid for each numbered list of blocks, and one for the layers outside such lists."""
    if not any(modules):
        return None
    families: dict[str, _Family[Item]] = defaultdict(lambda: defaultdict(dict))
    loose: dict[str, ByPass[Item]] = {}
    for module, passes in modules.items():
        head, index, tail = split_index(module or NO_LAYER)
        if index is None:
            loose[head] = passes
        else:
            families[head][tail][index] = passes
    grids = [grid for item in families.items() for grid in _block_grids(*item, cell)]
    if loose:
        grids.append(_loose_grid(loose, cell, "other layers" if grids else "layer"))
    return _trimmed(grids, names or {})


def _block_grids(head: str, family: _Family[Item], cell: _CellOf[Item]) -> Iterator[Grid]:
    if len(family) > _MOST_PARTS:
        family = _without_inner_numbers(family)
    indices = sorted({index for blocks in family.values() for index in blocks})
    width = math.ceil(len(indices) / math.ceil(len(indices) / _MOST_COLUMNS))
    for at in range(0, len(indices), width):
        band = indices[at : at + width]
        parts = [LineGroup(tail, _lines(blocks, band, cell)) for tail, blocks in family.items()]
        yield Grid(f"{head}N", [str(index) for index in band], parts)


def _lines(blocks: dict[int, ByPass[Item]], band: list[int], cell: _CellOf[Item]) -> list[Line]:
    lines = []
    for name in _passes_of(blocks.values()):
        found = (blocks.get(index, {}).get(name) for index in band)
        lines.append(Line(name.title(), [cell(items) if items else None for items in found]))
    return lines


def _without_inner_numbers(family: _Family[Item]) -> _Family[Item]:
    """Merges the rows of numbered layers, such as experts. A cell shows a fault in any of them."""
    merged: _Family[Item] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for tail, blocks in family.items():
        pattern = INDEX.sub("*", tail)
        for index, passes in blocks.items():
            for name, sightings in passes.items():
                merged[pattern][index][name] += sightings
    return merged


def _loose_grid(modules: dict[str, ByPass[Item]], cell: _CellOf[Item], title: str) -> Grid:
    names = _passes_of(modules.values())
    parts = [
        LineGroup(
            module, [Line("", [cell(passes[name]) if name in passes else None for name in names])]
        )
        for module, passes in modules.items()
    ]
    return Grid(title, [name.title() for name in names], parts)


def _passes_of(layers: Iterable[ByPass[Item]]) -> list[str]:
    present = {name for passes in layers for name in passes}
    return [name for name in PASSES if name in present]


def _trimmed(grids: list[Grid], names: dict[str, str]) -> HeatMap:
    """Leaves out what does not fit, but never a marked row for an unmarked one."""
    total = sum(len(grid.parts) for grid in grids)
    if len(grids) > _MOST_GRIDS:
        grids = sorted(grids, key=lambda grid: not grid.faulty_columns)[:_MOST_GRIDS]
    for grid in grids:
        if len(grid.parts) > _MOST_PARTS:
            grid.parts = sorted(grid.parts, key=lambda part: -part.urgency)[:_MOST_PARTS]
    return HeatMap(grids, total - sum(len(grid.parts) for grid in grids), names)
