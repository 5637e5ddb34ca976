"""Walks a JSON document of any size, holding a few values at a time.

The values go through the standard decoder. ijson refuses the raw control characters that Kineto
leaves in its strings, and NaN, and takes a gigabyte for 20 kB of nested brackets.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fp4audit import limits

_CHUNK = 1 << 20
# With this much text ahead, a number cannot be mistaken for its own first digits.
_AHEAD = 1 << 12
_SPACE = re.compile(r"\s*")
_BATCH = 1 << 16
_BETWEEN_OBJECTS = re.compile(r"\}(?=\s*,\s*\{)")


class MalformedError(Exception):
    """The message says what is wrong with the document."""


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text, self._at = "", 0
        self._next_batch = 0  # after a failed batch, its text is read value by value
        self._lines_before = 0

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if len(self._text) - self._at >= _AHEAD or not self._read(_CHUNK):
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error in the last few characters may be a word or an escape that is cut.
                ran_out = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 10
                if not ran_out:
                    raise self._damaged(error.msg, error.pos) from None
                self._read_more_of_value()
            except RecursionError:
                raise MalformedError("the JSON is nested too deeply") from None
            except ValueError:
                raise self._damaged("a number is too long", self._at) from None
            else:
                return value

    def items(self) -> Iterator[Any]:
        """The values of the array that comes next."""
        self._take("[")
        while self.peek() != "]":
            yield from self._many_objects() or [self.value()]
            if self.peek() != "]":
                self._take(",")
        self._take("]")

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each key's value."""
        self._take("{")
        while self.peek() != "}":
            key = str(self.value())
            self._take(":")
            yield key
            if self.peek() != "}":
                self._take(",")
        self._take("}")

    def finish(self) -> None:
        """Read to the end, which is also where a compressed file's checksum is tested."""
        if self.peek():
            raise self._damaged("more follows the document", self._at)

    def _many_objects(self) -> list[Any]:
        """An array's next objects in one call, which is faster; none if their end was misjudged."""
        if self._at < self._next_batch:
            return []
        self._next_batch = self._at + _BATCH
        if not (last := _BETWEEN_OBJECTS.search(self._text, self._next_batch)):
            return []
        try:
            objects, length = self._decode(f"[{self._text[self._at : last.end()]}]")
        except (ValueError, RecursionError):
            return []
        self._at += length - len("[]")
        return list(objects)

    def _take(self, character: str) -> None:
        if not (found := self.peek()):
            raise _cut_short()
        if found != character:
            raise self._damaged(f"expecting {character!r}", self._at)
        self._at += 1

    def _read_more_of_value(self) -> None:
        held = len(self._text) - self._at
        if held > limits.LINE_BYTES:
            longest = limits.in_units(limits.LINE_BYTES)
            raise self._damaged(f"a value is longer than {longest}", self._at)
        if not self._read(max(held, _CHUNK)):
            raise _cut_short()

    def _read(self, size: int) -> bool:
        if more := self._file.read(size):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
            self._next_batch = 0
        return bool(more)

    def _damaged(self, cause: str, at: int) -> MalformedError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return MalformedError(f"damaged JSON at line {line:,}: {cause[0].lower()}{cause[1:]}")


def _cut_short() -> MalformedError:
    return MalformedError("the JSON is cut short; let the profiler finish, or copy the file again")
