"""Reads the lines of a text file of any size."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

_BLOCK = 1 << 16
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# A mail's quotation, or the rank that a launcher puts before each line.
_MARGIN = re.compile(r"(?:>[ >]*|\[[a-z]*\d+\]: ?|\d+: )")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class Quote(NamedTuple):
    """A line that is worth keeping, and how often it stood in a log."""

    kind: str
    text: str
    times: int


def numbered_lines(file: TextIO, wanted: Callable[[str], bool] = bool) -> Iterator[tuple[int, str]]:
    """Lines with their ends and without a terminal's colours. A huge line comes in pieces.

    A block of lines that is not `wanted` is skipped whole, which is most of a job's output.
    """
    before = 0
    while block := file.read(_BLOCK) + file.readline(_BLOCK):
        block = without_colours(block)
        if not block.isspace() and wanted(block):
            yield from enumerate(_LINE.findall(block), start=before + 1)
        before += block.count("\n")


def pasted_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Numbered lines without what quoting or a launcher has put before them."""
    for number, line in numbered_lines(file):
        yield number, without_margin(line)


def without_margin(line: str) -> str:
    return line[margin.end() :] if (margin := _MARGIN.match(line)) else line


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)
