"""Keeps module names, kernel names and log lines as text, wherever a report is printed.

A CI runner obeys any line that starts with "::", and "##[" or "##vso[" anywhere in a line.
"""

import io
import json
import re
from typing import TextIO

# How a message sets off a command.
QUOTED_CODE = re.compile(r"`([^`]+)`")
_INLINE_COMMAND = re.compile(r"(##\w*)\[")
_LINE_COMMAND = re.compile(r"^( *)::", re.MULTILINE)
_TRAILING_SPACES = re.compile(r"(?<! ) +(?=(\x1b\[[0-9;]*m)*\n)")


def printable(text: str) -> str:
    """One line, with whatever could redraw a terminal, hide or reorder text spelled out."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return _INLINE_COMMAND.sub(r"\1\\[", text)


def to_json(value: object, indent: int | None = None) -> str:
    """JSON whose names read back exactly. Its lines cannot start with a colon."""
    text = json.dumps(value, indent=indent)
    if "NaN" in text or "Infinity" in text:  # JSON has no such numbers, so they become null
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)
    return _INLINE_COMMAND.sub(r"\1\\u005b", text) if "##" in text else text


class SafeLines(io.StringIO):
    """Passes laid-out lines on to a stream. Only now is it known where each line starts."""

    def __init__(self, out: TextIO) -> None:
        super().__init__()
        self._out = out

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._out.encoding or "utf-8"

    def write(self, text: str) -> int:
        lines = _LINE_COMMAND.sub(r"\1\\::", _TRAILING_SPACES.sub("", text))
        self._out.write(lines.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        if not self._out.closed:
            self._out.flush()

    def isatty(self) -> bool:
        return self._out.isatty()


def write_markup(document: str, out: TextIO) -> None:
    """Write HTML or XML as ASCII, which means the same in the encoding of any stream."""
    SafeLines(out).write(document.encode("ascii", "xmlcharrefreplace").decode() + "\n")
