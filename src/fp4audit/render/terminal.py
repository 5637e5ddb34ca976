"""Draws a document for a terminal or a pipe: notices first, the verdict last."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest
from typing import NamedTuple, TextIO

from rich.console import Console
from rich.text import Text

from fp4audit.render.document import (
    ESSENTIAL,
    MINOR,
    MISSING,
    USEFUL,
    USUAL,
    Document,
    Fact,
    Notice,
    Section,
)
from fp4audit.render.escaping import SafeLines
from fp4audit.render.terminal_table import indented, plain, table_lines
from fp4audit.wording import count

_COLOURS = {"pass": "green", "advice": "green", "fail": "red", "error": "red", "note": "cyan"}
_WIDEST, _LABEL_WIDTH = 120, 10
# A log line or a list of layers must not push the fix off the screen.
_MOST_LINES_OF_CODE = 3
_MOST_FINDINGS_OF_A_RULE = 5
_SHORTENED = Section(
    "", facts=[Fact("shortened", "-o report.html shows every finding in full")], has_heading=False
)


class _Length(NamedTuple):
    """How much of a document is drawn. The worst findings lose only their lines of TOML."""

    table_rows: int | None = None
    lesser_weight: int = MINOR  # the lightest facts that lesser findings keep
    section_weight: int = MINOR
    worst_weight: int = MINOR


_NO_FACTS = ESSENTIAL + 1
# The first of these that fits is drawn.
_LENGTHS = (
    _Length(),
    *(_Length(rows, ESSENTIAL) for rows in (None, 8)),
    *(_Length(rows, _NO_FACTS) for rows in (8, 4, 2)),
    *(_Length(2, _NO_FACTS, weight) for weight in (USEFUL, USUAL)),
    _Length(2, _NO_FACTS, USUAL, USEFUL),
)


def make_console(out: TextIO) -> Console:
    return Console(
        file=SafeLines(out),
        width=min(shutil.get_terminal_size((100, 24)).columns, _WIDEST),
        # FORCE_COLOR is not meant for files.
        force_terminal=None if out in (sys.stdout, sys.stderr) else False,
        markup=False,
        emoji=False,
        highlight=False,
    )


def draw(document: Document, out: TextIO) -> None:
    console = make_console(out)
    for length in _LENGTHS:
        lines = list(_lines(console, document, length))
        if len(lines) <= (document.terminal_lines or math.inf):
            break
    console.print(Text("\n").join(lines), soft_wrap=True)


def _lines(console: Console, document: Document, length: _Length) -> Iterator[Text]:
    yield from _wrapped(console, plain(f"{document.name}: {' | '.join(document.subject)}", "dim"))
    if document.constructed:
        yield from _wrapped(console, plain(document.constructed, "bold magenta"))
    yield Text()
    notices, is_shortened = _notices(console, document, length)
    yield from notices
    sections = [*document.text_sections, _SHORTENED] if is_shortened else document.text_sections
    for section, following in zip_longest(sections, sections[1:]):
        yield from _section(console, section, length)
        # Lists of facts without a heading run on.
        if not following or any(each.has_heading or each.table for each in (section, following)):
            yield Text()
    # One line, so that `tail -1` and `grep` get all of it.
    if verdict := document.verdict:
        yield Text.assemble((verdict.upper(), _style(verdict)), plain(f": {document.summary}"))
    else:
        yield plain(document.summary, "bold")


def _notices(console: Console, document: Document, length: _Length) -> tuple[list[Text], bool]:
    """Returns the lines of the notices, and whether any was shortened."""
    lines: list[Text] = []
    is_shortened = False
    costliest = next((each for each in document.notices if each.severity == "warning"), None)
    for severity, alike in groupby(document.notices, key=lambda notice: notice.severity):
        is_whole = severity in (document.notices[0].severity, MISSING)
        weight = length.worst_weight if is_whole else length.lesser_weight
        is_spaced = severity != "note" and weight != _NO_FACTS
        by_rule: dict[str, list[Notice]] = {}
        for notice in alike:
            by_rule.setdefault(notice.rule, []).append(notice)
        for rule, notices in by_rule.items():
            shown = notices[:_MOST_FINDINGS_OF_A_RULE] if rule else notices
            blocks = [
                _notice(console, notice, min(weight, ESSENTIAL) if notice is costliest else weight)
                for notice in shown
            ]
            if hidden := len(notices) - len(shown):
                blocks.append([plain(f"and {count(hidden, f'more {rule} finding')}")])
            is_shortened |= hidden > 0 or weight != MINOR
            for block in blocks:
                lines += [*block, Text()] if is_spaced else block
        if not is_spaced:
            lines.append(Text())
    return lines, is_shortened


def _notice(console: Console, notice: Notice, weight: int) -> list[Text]:
    name = "missing evidence" if notice.severity == MISSING else notice.severity
    title = plain(f"{name}[{notice.rule}]" if notice.rule else name, _style(notice.severity))
    message = plain(f": {notice.message}", "" if notice.severity == "note" else "bold")
    facts = (fact for fact in notice.facts if fact.weight >= weight)
    return [*_wrapped(console, Text.assemble(title, message)), *_facts(console, facts, indent=2)]


def _section(console: Console, section: Section, length: _Length) -> Iterator[Text]:
    indent = 2 if section.has_heading else 0
    if section.has_heading:
        heading = Text.assemble(plain(section.title, "bold"), "  ", plain(section.lead, "dim"))
        yield from _wrapped(console, heading)
    if table := section.table:
        yield from table_lines(
            console, table.cut(table.terminal_rows).cut(length.table_rows), indent
        )
    facts = (fact for fact in section.facts if fact.weight >= length.section_weight)
    yield from _facts(console, facts, indent)


def _facts(console: Console, facts: Iterable[Fact], indent: int) -> Iterator[Text]:
    """Wraps each text beside its label. A repeated label is shown once."""
    width = max(console.width - indent - _LABEL_WIDTH, 20)
    previous = None
    for fact in facts:
        text = plain(fact.text or "")
        lines = [text] if fact.is_one_line else list(text.wrap(console, width))
        if fact.is_code and len(lines) > _MOST_LINES_OF_CODE:
            del lines[_MOST_LINES_OF_CODE:]
            lines[-1] = Text(lines[-1].plain[: width - 4].rstrip() + " ...")
        for line in lines:
            label = "" if fact.label == previous else fact.label
            yield Text.assemble(" " * indent, plain(label.ljust(_LABEL_WIDTH), "dim"), line)
            previous = fact.label


def _wrapped(console: Console, text: Text) -> Iterator[Text]:
    """Wraps a title, and indents its further lines so that only titles stand at the margin."""
    yield (first := text.wrap(console, console.width)[0])
    if rest := text.plain[len(first) :].lstrip():
        yield from indented(console, text[-len(rest) :], 2)


def _style(verdict_or_severity: str) -> str:
    return f"bold {_COLOURS.get(verdict_or_severity, 'yellow')}"
