"""A read-only SQLite file whose large tables are read as numpy columns."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4audit.errors import InputError
from fp4audit.readers import SQLITE_MAGIC, sqlite_pages
from fp4audit.readers.numbering import Numbering
from fp4audit.readers.progress import Progress, ignore
from fp4audit.readers.sqlite_pages import HEADER_BYTES, Layout
from fp4audit.readers.trace import ABSENT, Column

_TABLE_INFO = "SELECT {} FROM pragma_table_xinfo(?)"
_SMALLEST_ROW_BYTES = 6


class Table(NamedTuple):
    """Columns in rowid order. NULL is ABSENT, and a text column holds indices into `strings`."""

    columns: list[Column]
    strings: list[str]


class Database:
    """A table that is absent reads as empty."""

    def __init__(
        self, db: sqlite3.Connection, path: Path, layout: Layout, progress: Progress = ignore
    ) -> None:
        self._db, self._path, self._layout, self._progress = db, path, layout, progress
        self._pages_read = 0
        self._roots: dict[str, int] = dict(
            db.execute("SELECT name, rootpage FROM sqlite_master WHERE type = 'table'")
        )

    def has(self, table: str) -> bool:
        return table in self._roots

    def column_names(self, table: str) -> list[str]:
        return [name for (name,) in self._db.execute(_TABLE_INFO.format("name"), (table,))]

    def rows(self, table: str, columns: str, clause: str = "") -> list[Any]:
        """The result of a small query."""
        if not self.has(table):
            return []
        return self._db.execute(f"SELECT {columns} FROM {table} {clause}").fetchall()

    def columns(self, table: str, integers: Sequence[str], text: str | None = None) -> Table:
        """Whole columns: `integers`, then `text`."""
        names = [*integers, text] if text else list(integers)
        present = self.column_names(table)
        if self.has(table) and (missing := [name for name in names if name not in present]):
            raise sqlite3.DataError(f"table {table} has no column {missing[0]}")
        codes = _Codes()
        if not self._is_plain(table):
            return Table(self._fetch(table, integers, text, codes), codes.decoded())

        positions = [present.index(name) for name in integers]
        text_position = present.index(text) if text else None
        capacity = self._most_rows(table)
        columns = [np.empty(capacity, dtype=np.int64) for _ in names]
        filled = 0
        for block in sqlite_pages.decode(
            self._path, self._layout, self._roots[table], positions, text_position
        ):
            self._pages_read += block.pages
            self._progress(self._pages_read / self._layout.pages)
            rows = slice(filled, filled := filled + len(block.columns[0]))
            if filled > capacity:
                raise _out_of_order(table)
            if text:
                block.columns[-1] = codes.renumber(block.columns[-1], block.strings)
            for column, values in zip(columns, block.columns, strict=True):
                column[rows] = values
            if len(block.irregular):
                rowids = ",".join(map(str, block.irregular_rowids.tolist()))
                clause = f"WHERE rowid IN ({rowids}) ORDER BY rowid"
                fetched = self._fetch(table, integers, text, codes, clause)
                if len(fetched[0]) != len(block.irregular):
                    raise _out_of_order(table)
                for column, values in zip(columns, fetched, strict=True):
                    column[rows][block.irregular] = values
        return Table([column[:filled] for column in columns], codes.decoded())

    def _most_rows(self, table: str) -> int:
        """An upper bound, cheap unlike count(*), and exact where no row was deleted."""
        [(first,)], [(last,)] = self.rows(table, "min(rowid)"), self.rows(table, "max(rowid)")
        span = 0 if first is None or last is None else max(last - first + 1, 0)
        if span > self._layout.pages * self._layout.page_size // _SMALLEST_ROW_BYTES:
            [(span,)] = self.rows(table, "count(*)")
        return int(span)

    def _is_plain(self, table: str) -> bool:
        """Whether each record holds every column in order, as it does where there is no key."""
        flags = self._db.execute(_TABLE_INFO.format("pk + hidden"), (table,))
        special = any(flag for (flag,) in flags)
        return bool(self._roots.get(table)) and self._layout.is_utf8 and not special

    def _fetch(
        self,
        table: str,
        integers: Sequence[str],
        text: str | None,
        codes: "_Codes",
        clause: str = "",
    ) -> list[Column]:
        """Columns by way of SQLite: slow, but right for any row."""
        selected = [f'ifnull("{name}", {ABSENT})' for name in integers]
        if text:
            selected.append(f'CAST("{text}" AS TEXT)')
        rows = self.rows(table, ", ".join(selected), clause)
        columns = [[row[at] for row in rows] for at in range(len(selected))]
        if text:
            columns[-1] = [ABSENT if item is None else codes[item.encode()] for item in columns[-1]]
        for name, column in zip(integers, columns, strict=False):
            if not all(isinstance(value, int) for value in column):
                raise sqlite3.DataError(f"{table}.{name} holds a value that is no integer")
        return [np.array(column, dtype=np.int64) for column in columns]


@contextmanager
def open_database(path: Path, progress: Progress = ignore) -> Iterator[Database]:
    """Open without locks or journals. Whatever is wrong with the file becomes an InputError."""
    try:
        layout = _read_header(path)
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as db:
            db.text_factory = _decode
            yield Database(db, path, layout, progress)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InputError(f"{path}: damaged SQLite file ({error}); export it again") from error


def _read_header(path: Path) -> Layout:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header:
        raise InputError(f"{path}: the file is empty")
    if not header.startswith(SQLITE_MAGIC):
        raise InputError(f"{path}: not a SQLite file; make one with `nsys export --type sqlite`")
    size = path.stat().st_size
    layout = Layout.parse(header.ljust(HEADER_BYTES, b"\0"), size)
    if size < max(layout.page_size * layout.pages, HEADER_BYTES):
        raise InputError(f"{path}: cut short after {size:,} bytes; copy or export it again")
    return layout


class _Codes(Numbering[bytes]):
    def renumber(self, column: Column, strings: list[bytes]) -> Column:
        """Turn indices into `strings` into these numbers."""
        numbers = np.fromiter(map(self.__getitem__, strings), np.int64, len(strings))
        return np.append(numbers, ABSENT)[column]

    def decoded(self) -> list[str]:
        return [_decode(value) for value in self]


def _decode(value: bytes) -> str:
    return value.decode("utf-8", errors="replace")


def _out_of_order(table: str) -> sqlite3.DatabaseError:
    return sqlite3.DatabaseError(f"the rows of table {table} are out of order")
