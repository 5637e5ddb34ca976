"""Lays a table out for a terminal. Figures are never cut: the terminal wraps a long row."""

from collections.abc import Iterator, Sequence
from itertools import product, zip_longest

from rich.console import Console
from rich.text import Text

from fp4audit.render.document import Bar, Table, TableRow, Tag
from fp4audit.render.escaping import printable

_TONES = {"fault": "bold red", "alert": "bold yellow", "low": "green", "quiet": "dim"}
_NARROWEST_LABEL = 16
_NARROWEST_BAR, _WIDEST_BAR = 8, 32


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def indented(console: Console, text: Text, indent: int) -> Iterator[Text]:
    for line in text.wrap(console, max(console.width - indent, 20)):
        yield Text.assemble(" " * indent, line)


def table_lines(console: Console, table: Table, indent: int) -> Iterator[Text]:
    """Fits a table to the width: first its gaps narrow, and then its tags lose their details."""
    rows = [TableRow(table.headings[0], table.headings[1:]), *table.rows]
    widest_label = max(_label(row).cell_len for row in rows if row.cells)
    least_room = min(widest_label, _NARROWEST_LABEL)
    for with_details, gap in product((True, False), (2, 1)):
        cells = [_cells(row, with_details) for row in rows]
        columns = zip_longest(*(line for lines in cells for line in lines), fillvalue=Text())
        widths = [max(cell.cell_len for cell in column) for column in columns]
        room = console.width - indent - sum(widths) - gap * len(widths)
        if room >= least_room:
            break
    labels = list(_labels(rows, fits=widest_label <= room))
    label_widths = (
        label.cell_len for (_, label), row in zip(labels, rows, strict=True) if row.cells
    )
    label_width = min(max(label_widths), max(room, least_room))
    bar_width = min(room - label_width - gap, _WIDEST_BAR)
    # Without colours, only bars of one segment can be read.
    has_bars = bar_width >= _NARROWEST_BAR and all(len(bar.segments) == 1 for bar in table.bars)
    for row, (above, label), lines in zip(rows, labels, cells, strict=True):
        style = "dim" if row is rows[0] or not row.cells else ""
        if not row.cells or label.cell_len > label_width:
            above, label = [*above, label], Text()
        for each in above:
            yield from indented(console, Text.assemble(each, style=style), indent)
        for line in lines:
            padded = [_padded(label, label_width, to_the_left=True)]
            padded += [_padded(cell, widths[at], at in table.left) for at, cell in enumerate(line)]
            if row.bar and has_bars:
                padded.append(_bar(console, row.bar, bar_width / table.scale))
            yield Text.assemble(" " * indent, Text(" " * gap).join(padded), style=style)
            label = Text()
    if footnote := table.footnote(with_details):
        yield from indented(console, plain(footnote, "dim"), indent)


def _label(row: TableRow) -> Text:
    return plain(f"  {row.label}" if row.is_inner else row.label)


def _labels(rows: Sequence[TableRow], fits: bool) -> Iterator[tuple[list[Text], Text]]:
    """Gives each row the lines above it and its own label. Long ones share their start."""
    previous = None
    for row in rows:
        if fits or not row.split_label:
            previous = None
            yield [], _label(row)
        else:
            start, rest = row.split_label
            yield [] if start == previous else [plain(start)], plain(f"  {rest}")
            previous = start


def _cells(row: TableRow, with_details: bool) -> list[tuple[Text, ...]]:
    """Returns the row's lines: a cell takes one for each of its tags."""
    columns = [
        [plain(cell)] if isinstance(cell, str) else [_tag(tag, with_details) for tag in cell]
        for cell in row.cells
    ]
    return list(zip_longest(*columns, fillvalue=Text()))


def _tag(tag: Tag, with_detail: bool) -> Text:
    detail = f" {tag.detail:>6}" if with_detail and tag.detail else ""
    return Text.assemble(plain(tag.text, _TONES[tag.tone]), plain(detail))


def _padded(cell: Text, width: int, to_the_left: bool) -> Text:
    space = " " * (width - cell.cell_len)
    return Text.assemble(cell, space) if to_the_left else Text.assemble(space, cell)


def _bar(console: Console, bar: Bar, cells_per_unit: float) -> Text:
    first, last = (round(cells_per_unit * edge) for edge in (bar.start, bar.end))
    length = max(last - first, 1) if bar.end > bar.start else 0
    return Text(" " * (last - length) + ("#" if console.options.ascii_only else "█") * length)
