"""Draws a document as GitHub-flavoured Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TextIO

from fp4audit.render.document import MISSING, Document, Fact, Notice, Table, Tag
from fp4audit.render.escaping import QUOTED_CODE, SafeLines, printable
from fp4audit.wording import count

# GitHub refuses a longer comment than 65,536 characters.
_MOST_CHARACTERS_OF_A_SEVERITY, _MOST_ROWS, _LONGEST_VALUE = 7_000, 30, 500
# Plain words and numbers. Anything else could be markup, a link, a mention or an emoji.
_PROSE = re.compile(r"(?!.*(www\.|:\S))[A-Za-z0-9 .,;:%()'\"=?+/-]*", re.IGNORECASE)
_WORD = re.compile(r"(?:`[^`]+`|\S)+")


def draw(document: Document, out: TextIO) -> None:
    SafeLines(out).write("\n\n".join(_blocks(document)) + "\n")


def _blocks(document: Document) -> Iterator[str]:
    yield f"## {document.name} {(document.verdict or '').upper()}: {_text(document.summary)}"
    if document.constructed:
        yield f"> **{_text(document.constructed.strip())}**"
    if subject := document.subject:
        yield " | ".join([_code(subject[0]), *map(_text, subject[1:])])
    for _, notices in groupby(document.notices, key=lambda notice: notice.severity):
        yield from _within_limit(map(_notice, notices))
    for section in document.text_sections:
        title = _text(section.title)
        yield f"<details><summary>{title}</summary>" if section.is_folded else f"### {title}"
        table = _table(section.table.cut(_MOST_ROWS)) if section.table else ""
        yield from filter(None, (_text(section.lead), table, _list(section.facts[:_MOST_ROWS])))
        if section.is_folded:
            yield "</details>"


def _within_limit(blocks: Iterable[str]) -> Iterator[str]:
    room, hidden = _MOST_CHARACTERS_OF_A_SEVERITY, 0
    for block in blocks:
        room -= len(block)
        if room >= 0:
            yield block
        else:
            hidden += 1
    if hidden:
        yield f"And {count(hidden, 'more finding')} in `--format json`."


def _notice(notice: Notice) -> str:
    name = "Missing evidence" if notice.severity == MISSING else notice.severity.title()
    title = f"{name} {_code(notice.rule)}" if notice.rule else name
    headline = f"{title}: {_text(notice.message)}"
    return headline if notice.severity == "note" else f"### {headline}\n\n{_list(notice.facts)}"


def _list(facts: Iterable[Fact]) -> str:
    """Lists facts, with those that share a label under it."""
    grouped: dict[str, list[str]] = {}
    for fact in facts:
        grouped.setdefault(fact.label, []).append(
            (_code if fact.is_code else _text)(fact.text or "")
        )
    lines = []
    for label, values in grouped.items():
        separator = " " if len(values) == 1 else "\n  - "
        lines.append(separator.join([f"- **{_text(label[0].upper() + label[1:])}:**", *values]))
    return "\n".join(lines)


def _table(table: Table) -> str:
    lines = [list(map(_text, table.headings)), [":--", *["--:"] * (len(table.headings) - 1)]]
    lines += [[_code(row.label), *map(_cell, row.cells)] for row in table.rows]
    rows = ("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
    return "\n".join([*rows, "", _text(table.footnote())]).strip()


def _cell(cell: str | list[Tag]) -> str:
    return _text(cell) if isinstance(cell, str) else "<br>".join(map(_tag, cell))


def _tag(tag: Tag) -> str:
    name = f"**{_code(tag.text)}**" if tag.tone == "fault" else _code(tag.text)
    return f"{name} {_text(tag.detail)}".strip()


def _text(text: str) -> str:
    """Sets each run of words that is not plainly prose as code."""
    parts = []
    for is_prose, words in groupby(_WORD.findall(_clipped(text)), key=_is_prose):
        run = " ".join(words)
        code = run.rstrip(".,;") or run
        parts.append(run if is_prose else _span(_unquoted(code)) + run[len(code) :])
    return " ".join(parts)


def _is_prose(word: str) -> bool:
    return bool(_PROSE.fullmatch(word))


def _unquoted(code: str) -> str:
    quoted = QUOTED_CODE.fullmatch(code)
    return quoted[1] if quoted else code


def _code(text: str) -> str:
    return _span(_clipped(text))


def _span(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _clipped(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + " ..."
