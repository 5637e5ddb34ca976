"""What a view shows, apart from how it is drawn.

A view's `describe` returns a Document. `terminal`, `markdown` and `html.page` draw it, and escape
every string in it. Empty facts, tables and sections are not drawn, so views need not test for them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import ClassVar, NamedTuple, Protocol

from fp4audit.wording import count

# How much a fact matters. A document that is too long loses the lightest first.
MINOR, USEFUL, USUAL, ESSENTIAL = range(4)
# The severity of missing evidence.
MISSING = "missing"


class Fact(NamedTuple):
    label: str
    text: str | None
    weight: int = USUAL
    is_code: bool = False
    in_full: str = ""  # what a page has in place of a shortened text
    figure: str = ""  # set large where the fact is a tile
    is_one_line: bool = False  # it is there to be pasted, so it is never wrapped


class Notice(NamedTuple):
    """A finding, a piece of missing evidence or a warning."""

    severity: str
    message: str
    rule: str = ""
    facts: Sequence[Fact] = ()


class Tag(NamedTuple):
    """A coloured word in a table's cell."""

    text: str
    tone: str  # fault, alert, low or quiet
    detail: str = ""  # follows it, if there is room
    hint: str = ""  # shown on pointing at it


class Segment(NamedTuple):
    colour: str  # a class of the style sheet
    value: float
    name: str = ""  # in the legend


class Bar(NamedTuple):
    lanes: Sequence[Sequence[Segment]]  # one below the other, each stacked from the left
    start: float = 0
    tick: Segment | None = None  # a value to compare with

    @property
    def segments(self) -> list[Segment]:
        return [*(each for lane in self.lanes for each in lane), *filter(None, [self.tick])]

    @property
    def end(self) -> float:
        longest = max(sum(segment.value for segment in lane) for lane in self.lanes)
        return max(self.start + longest, self.tick.value if self.tick else 0)


class TableRow(NamedTuple):
    """A row of a table, or without cells a subheading."""

    label: str
    cells: Sequence[str | list[Tag]] = ()
    bar: Bar | None = None
    is_inner: bool = False  # a part of the row or subheading above
    urgency: float = 0  # the least urgent rows are the first to be left out
    split_label: tuple[str, str] | None = None  # a start that rows may share, and the rest
    key: Sequence[str] = ()  # explains its signs, below the table


@dataclass
class Table:
    """Rows under headings. A column in which no row has anything is left out."""

    headings: Sequence[str]
    rows: Sequence[TableRow]
    left: Sequence[int] = ()  # the cells that hold words, not figures
    note: str = ""
    details_key: str = ""  # explains the tags' details, if they are drawn
    terminal_rows: int | None = None  # the most that a terminal shows
    full_bar: float = 0  # the value that fills the bars' column, unless a bar is longer
    hidden: int = 0

    def __post_init__(self) -> None:
        columns = zip(*(row.cells for row in self.rows if row.cells), strict=True)
        used = [any(column) for column in columns]
        self.headings = list(compress(self.headings, [True, *used]))
        self.rows = [row._replace(cells=list(compress(row.cells, used))) for row in self.rows]
        self.left = [sum(used[:at]) for at in self.left if used and used[at]]

    def cut(self, most: int | None) -> "Table":
        """Keeps the most urgent rows, in their order."""
        kept = sorted(range(len(self.rows)), key=lambda at: -self.rows[at].urgency)[:most]
        rows = [self.rows[at] for at in sorted(kept)]
        return replace(self, rows=rows, hidden=self.hidden + len(self.rows) - len(rows))

    @property
    def bars(self) -> list[Bar]:
        return [row.bar for row in self.rows if row.bar]

    @property
    def scale(self) -> float:
        return max([self.full_bar, *(bar.end for bar in self.bars)]) or 1

    @property
    def legend(self) -> dict[str, str]:
        return {each.colour: each.name for bar in self.bars for each in bar.segments if each.name}

    def footnote(self, with_details: bool = True) -> str:
        more = f"{count(self.hidden, 'more row')} in --format json" if self.hidden else ""
        keys = dict.fromkeys(entry for row in self.rows for entry in row.key)
        parts = (self.details_key if with_details else "", *keys, self.note, more)
        return "; ".join(filter(None, parts))


class Chart(Protocol):
    """What only a page can draw."""

    macro: ClassVar[str]  # of charts.html


@dataclass
class Section:
    title: str
    lead: str = ""
    table: Table | None = None
    facts: Sequence[Fact] = ()
    chart: Chart | None = None
    has_heading: bool = True  # in a terminal
    is_folded: bool = False  # on a page and in Markdown
    is_summary: bool = False  # a page is read from its top, so there it comes first

    def __post_init__(self) -> None:
        self.table = self.table if self.table and self.table.rows else None
        self.facts = [fact for fact in self.facts if fact.text]


# Sections that only a page has room for. They are worked out only when one is drawn.
PageOnly = Callable[[], Iterable[Section]]


@dataclass
class Document:
    name: str  # such as "fp4audit bench"
    subject: Sequence[str]  # the command first, then where it ran
    verdict: str | None  # pass, fail, inconclusive or advice
    summary: str  # the sentence that goes with the verdict
    sections: Sequence[Section | PageOnly]
    notices: Sequence[Notice] = ()  # the worst first
    tiles: Sequence[Fact] = ()  # the figures at the top of a page
    constructed: str | None = None  # says that this is no real run
    terminal_lines: int | None = None  # beyond which a terminal shortens it

    @property
    def text_sections(self) -> list[Section]:
        sections = (each for each in self.sections if isinstance(each, Section))
        return [section for section in sections if section.table or section.facts]

    @property
    def page_sections(self) -> list[Section]:
        groups = ([each] if isinstance(each, Section) else each() for each in self.sections)
        filled = (
            each for group in groups for each in group if each.table or each.facts or each.chart
        )
        return sorted(filled, key=lambda section: not section.is_summary)


def single_bar(colour: str, value: float, name: str = "", start: float = 0) -> Bar:
    return Bar([[Segment(colour, value, name)]], start)
