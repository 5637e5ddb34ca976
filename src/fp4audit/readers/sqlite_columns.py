"""A read-only SQLite file whose large tables are read as numpy columns.

Stepping through rows in Python is slow, so SQLite joins each column of a range of rows into one
text, which numpy parses. Most of the time then goes into writing and parsing digits.
"""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4audit import sqlite_file
from fp4audit.errors import InputError
from fp4audit.readers.progress import Progress, ignore
from fp4audit.readers.trace import ABSENT, Column, Numbering

_HEADER_BYTES = 100
_PIECE_ROWS = 1 << 16
_MOST_THREADS = 4
_LONG = 10**9


class Columns(NamedTuple):
    """Columns in rowid order. NULL is ABSENT, or "". A text column holds indices into `strings`."""

    columns: list[Column]
    strings: list[str]


class Database:
    """Reads the tables of a SQLite file. One that is absent reads as empty."""

    def __init__(self, db: sqlite3.Connection, path: Path, progress: Progress) -> None:
        self._db, self._path, self._progress = db, path, progress
        self._tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}

    def has(self, table: str) -> bool:
        return table in self._tables

    def column_names(self, table: str) -> list[str]:
        found = self._db.execute("SELECT name FROM pragma_table_xinfo(?)", (table,))
        return [name for (name,) in found]

    def rows(self, table: str, columns: str, clause: str = "") -> list[Any]:
        """The result of a small query."""
        if not self.has(table):
            return []
        return self._db.execute(f"SELECT {columns} FROM {table} {clause}").fetchall()

    def columns(
        self, table: str, integers: Sequence[str], text: str | None = None, where: str = "true"
    ) -> Columns:
        """The values of SQL expressions for each row: `integers`, then `text`."""
        source = f"FROM {table} WHERE {where} AND "
        # On a shared connection, another thread's query would wipe the message of an error.
        with sqlite_file.connect(self._path) as db:
            db.text_factory = bytes
            ranges = sqlite_file.rowid_ranges(db, table, _PIECE_ROWS) if self.has(table) else []
            swaps = [_swaps(db, each, [source + rowids for rowids in ranges]) for each in integers]
        selected = list(map(_joined, integers, swaps))
        selected += [f"group_concat(ifnull({text}, ''), char(0))"] if text else []
        strings = Numbering[bytes]()

        def read(rowids: str) -> tuple[list[Column], bytes]:
            with sqlite_file.connect(self._path) as db:
                db.text_factory = bytes
                joined = db.execute(f"SELECT {', '.join(selected)} {source}{rowids}").fetchone()
            names = (f"{table}.{each}" for each in integers)
            return list(map(_parse, names, joined, swaps)), joined[-1] or b""

        wholes = [bytearray() for _ in selected]  # these grow in place
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            for done, (columns, last) in enumerate(pool.map(read, ranges), start=1):
                self._progress(done / len(ranges))
                if text:
                    texts = last.split(b"\0") if len(columns[0]) else []
                    columns.append(np.fromiter(map(strings.__getitem__, texts), np.int64))
                if len(set(map(len, columns))) > 1:
                    raise sqlite3.DataError(f"{table} holds a value of the wrong type")
                for whole, column in zip(wholes, columns, strict=True):
                    whole += column.data
        return Columns([np.frombuffer(w, np.int64) for w in wholes], list(map(_decode, strings)))


@contextmanager
def open_database(path: Path, progress: Progress = ignore) -> Iterator[Database]:
    """Opens a SQLite file. Whatever is wrong with it becomes an InputError."""
    try:
        _check_header(path)
        with sqlite_file.connect(path) as db:
            db.text_factory = _decode
            yield Database(db, path, progress)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (sqlite3.Error, ValueError) as error:
        raise InputError(f"{path}: damaged SQLite file ({error}); export it again") from error


def _check_header(path: Path) -> None:
    """Names what is wrong with a file that SQLite would call malformed, or read as empty."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if not header:
        raise InputError(f"{path}: the file is empty")
    if not header.startswith(sqlite_file.MAGIC):
        raise InputError(f"{path}: not a SQLite file; make one with `nsys export --type sqlite`")
    page_size, pages = (int.from_bytes(header[at], "big") for at in (slice(16, 18), slice(28, 32)))
    if (size := path.stat().st_size) < max(page_size * pages, _HEADER_BYTES):
        raise InputError(f"{path}: cut short after {size:,} bytes; copy or export it again")


def _swaps(db: sqlite3.Connection, integer: str, pieces: list[str]) -> dict[int, int]:
    """Trades each long value that begins many pieces, as a thread's id does, with a digit."""
    firsts = Counter(db.execute(f"SELECT {integer} {each} LIMIT 1").fetchone() for each in pieces)
    common = [row[0] for row, count in firsts.items() if row and count > 1 + len(pieces) / 8]
    digits = dict(enumerate(each for each in common if type(each) is int and each >= _LONG))
    return {value: digit for digit, value in digits.items()} | digits


def _joined(integer: str, swaps: dict[int, int]) -> str:
    cases = "".join(f"WHEN {value} THEN '{other}' " for value, other in swaps.items())
    plain = f"ifnull({integer}, {ABSENT})"
    swapped = f"CASE {integer} {cases}ELSE {plain} END" if cases else plain
    return f"group_concat({swapped})"


def _parse(name: str, joined: bytes | None, swaps: dict[int, int]) -> Column:
    if joined and joined.translate(None, b"-,0123456789"):
        raise sqlite3.DataError(f"{name} holds a value that is no integer")
    column = np.fromstring(joined or b"", np.int64, sep=",")
    for is_swapped, value in [(column == other, value) for value, other in swaps.items()]:
        column[is_swapped] = value
    return column


def _decode(value: bytes) -> str:
    return value.decode("utf-8", errors="replace")
