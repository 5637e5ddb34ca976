"""The audit file: one SQLite table for each class of the model."""

import json
import re
import sqlite3
import sys
import typing
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import Field, fields
from functools import cache, lru_cache, partial
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fp4audit import limits, sqlite_file
from fp4audit.audit.model import (
    OPERANDS,
    PASSES,
    ROLES,
    UNKNOWN_KERNELS,
    Audit,
    Gap,
    Note,
    Run,
    UnusedWeight,
)
from fp4audit.errors import InputError
from fp4audit.files import written_whole

SUFFIX = ".fp4audit"
APPLICATION_ID = int.from_bytes(b"FP4A", "big")
_ROWS_OF_A_PIECE, _BYTES_OF_A_WHOLE = 2560, 1 << 20
_ALL_ROWS = "rowid between -9e999 and 9e999"
_LARGEST = 1 << 53
_NAN = "NaN"  # as text, since SQLite would store the number as NULL
_SQL_TYPES: dict[type, str] = {int: "INTEGER", bool: "INTEGER", float: "REAL"}
# As formats 1 to 3 have it, whatever is written today.
_OLD_REMARK = re.compile(r"Kernels of unknown purpose take .*?(?: used the weights of (.*)\.)?")
# What a column of this name may hold, in any table. Other whole numbers are from 0 to _LARGEST.
_ALLOWED: dict[str, Container[object]] = {
    "pass": PASSES,
    "numerics.pass": OPERANDS,
    "role": ROLES,
    "calls": range(1, _LARGEST),
    "world_size": range(limits.WORLD_SIZE + 1),
}
# The list fields of an audit, with the class of their rows.
TABLES: dict[str, type] = {
    each.name: typing.get_args(each.type)[0]
    for each in fields(Audit)
    if typing.get_origin(each.type) is list
}


class _Column(NamedTuple):
    name: str
    kind: type
    is_optional: bool
    is_figure: bool  # it differs between replicas. JSON would also round a float
    field: Field[object]


def _columns(row_class: type) -> list[_Column]:
    columns = []
    for each in fields(row_class):
        options = typing.get_args(each.type)
        is_optional = type(None) in options
        kind = options[0] if is_optional else typing.get_origin(each.type) or each.type
        name, is_figure = each.name.rstrip("_"), kind is float or each.name == "rank"
        columns.append(_Column(name, typing.cast(type, kind), is_optional, is_figure, each))
    return columns


_CLASSES = {"run": Run, **TABLES}
_SCHEMA = {name: _columns(row_class) for name, row_class in _CLASSES.items()}
# The first format that holds each "table" and each "table.column".
_SINCE: dict[str, int] = {each.name: each.metadata.get("since", 1) for each in fields(Audit)}
_SINCE |= {
    f"{table}.{column.name}": column.field.metadata.get("since", _SINCE[table])
    for table, columns in _SCHEMA.items()
    for column in columns
}
FORMAT_VERSION = max(_SINCE.values())
_known_widths: dict[object, dict[str, int]] = {}  # by schema, which the files of a job share


def lacks(audit: Audit, evidence: str) -> bool:
    """Whether an audit is older than this "table" or "table.column"."""
    return (audit.format or FORMAT_VERSION) < _SINCE[evidence]


def save(audit: Audit, path: Path) -> None:
    """Write the file whole or not at all. An older audit keeps its version, and so its lacks."""
    try:
        with (
            written_whole(path) as draft,
            # Nobody else knows of the draft, and Lustre is often mounted without locks.
            closing(sqlite3.connect(f"{draft.as_uri()}?nolock=1", uri=True)) as connection,
        ):
            connection.executescript(
                f"pragma page_size = 1024; pragma application_id = {APPLICATION_ID};"
                f"pragma user_version = {audit.format or FORMAT_VERSION}; pragma synchronous = off;"
                "pragma journal_mode = off; begin;"
            )
            for name, columns in _SCHEMA.items():
                declared = (f"[{c.name}] {_SQL_TYPES.get(c.kind, 'TEXT')}" for c in columns)
                connection.execute(f"create table [{name}] ({', '.join(declared)})")
                rows = [audit.run] if name == "run" else getattr(audit, name)
                insert = f"insert into [{name}] values ({', '.join('?' * len(columns))})"
                connection.executemany(
                    insert, zip(*(_stored(c, rows) for c in columns), strict=True)
                )
            connection.commit()
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"{path}: cannot write the audit: {error}") from error


def _stored(column: _Column, rows: list[Any]) -> Iterator[object]:
    values = map(attrgetter(column.field.name), rows)
    if column.kind is dict:
        return (json.dumps(each, default=repr, ensure_ascii=False) for each in values)
    return (each if each == each else _NAN for each in values) if column.kind is float else values


def load(path: Path) -> Audit:
    with loading(path) as finish:
        return finish()


@contextmanager
def loading(path: Path) -> Iterator[Callable[[], Audit]]:
    """Begins to read a file on another thread, and gives the function that waits for its audit."""
    with _refusing_damage(path):
        if path.is_file():
            limits.require_small_file(path, limits.AUDIT_BYTES, "an audit")
        with ExitStack() as stack:
            db = stack.enter_context(sqlite_file.connect(path))
            (version,) = db.execute("pragma user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path}: written by a newer fp4audit (format {version}; this one reads up to "
                    f"{FORMAT_VERSION}). Upgrade fp4audit."
                )
            version = max(version, 1)
            batches = _batches(db, version, path.stat().st_size)
            # A lone batch is described before its figures are read, so one connection will do.
            second = stack.enter_context(sqlite_file.connect(path)) if batches[1:] else db
            helper = stack.enter_context(ThreadPoolExecutor(1))
            described = helper.map(partial(_descriptions, second), batches)

            @_refusing_damage(path)
            def finish() -> Audit:
                tables: dict[str, list[Any]] = {table: [] for table in _SCHEMA}
                for pieces, descriptions in zip(batches, described, strict=True):
                    for piece, lines in zip(pieces, descriptions, strict=True):
                        tables[piece.table] += _rows(db, piece, lines) if lines else ()
                (run,) = tables.pop("run")
                return _with_prose_read(Audit(run, format=version, **tables))

            yield finish


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: the audit file is damaged: {error}") from error


def _with_prose_read(audit: Audit) -> Audit:
    """Fill in what older formats hold only in words: a topic, and in the first unused weights."""
    remarks: list[Gap | Note] = [*audit.gaps, *audit.notes] if lacks(audit, "gaps.topic") else []
    for remark in remarks:
        if said := _OLD_REMARK.fullmatch(remark.message):
            remark.topic = UNKNOWN_KERNELS
            if said[1] and audit.ranks and not audit.unused_weights:
                audit.unused_weights.append(UnusedWeight(audit.ranks[0].rank, said[1]))
    return audit


class _Piece(NamedTuple):
    table: str
    width: int  # how many of its columns the file holds
    rows: str  # a from clause


def _batches(db: sqlite3.Connection, version: int, size: int) -> list[list[_Piece]]:
    """Cuts up the tables. A batch has a piece of each, as a thread pays for every statement."""

    def pieces(table: str, width: int) -> list[_Piece]:
        is_small = size <= _BYTES_OF_A_WHOLE  # asking for its rowids would take the longest
        ranges = [_ALL_ROWS] if is_small else sqlite_file.rowid_ranges(db, table, _ROWS_OF_A_PIECE)
        return [_Piece(table, width, f"from [{table}] where {rowids}") for rowids in ranges]

    widths = _widths(db, version)
    cut = zip_longest(*(pieces(table, width) for table, width in widths.items() if width))
    return [list(filter(None, batch)) for batch in cut]


def _widths(db: sqlite3.Connection, version: int) -> dict[str, int]:
    """How many columns each table has: those that the file's version must have, and any more."""

    def width(table: str) -> int:
        present = {row[1] for row in db.execute(f"pragma table_info([{table}])")}
        names = (column.name for column in _SCHEMA[table])
        return sum(name in present or _SINCE[f"{table}.{name}"] <= version for name in names)

    schema = version, *db.execute("select sql from sqlite_master")
    if schema not in _known_widths:
        _known_widths[schema] = {table: width(table) for table in _SCHEMA}
    return _known_widths[schema]


def _descriptions(db: sqlite3.Connection, pieces: list[_Piece]) -> tuple[str | None, ...]:
    """For each piece, a line for each row. Ranks repeat them, so few need decoding."""
    each = (f"(select group_concat({_line(p.table, p.width)}, char(10)) {p.rows})" for p in pieces)
    return tuple(db.execute(f"select {', '.join(each)}").fetchone())


@cache
def _line(table: str, width: int) -> str:
    """SQL for a row as JSON: the name of an impossible figure or null, then all but its figures."""
    columns = _SCHEMA[table][:width]
    cases = " ".join(f"when {_is_odd(table, c)} then '{c.name}'" for c in columns if c.is_figure)
    names = (f"[{column.name}]" for column in columns if not column.is_figure)
    return f"json_array({', '.join([f'case {cases} end' if cases else 'null', *names])})"


def _is_odd(table: str, column: _Column) -> str:
    """The SQL condition for an impossible value. In SQL, text is larger than any number."""
    name = f"[{column.name}]"
    if column.name == "rank" and table == "ranks":
        is_sound = f"typeof({name}) = 'integer' and {name} between 0 and {limits.WORLD_SIZE}"
    elif column.name == "rank":
        is_sound = f"{name} in (select rank from ranks)"
    elif column.name.endswith("_us"):
        is_sound = f"{name} between 1e-30 and {_LARGEST} or {name} = 0"
    elif column.name.endswith("_share"):
        is_sound = f"{name} between 0 and 1"
    elif column.name in ("seconds", "watts"):
        is_sound = f"{name} between -{_LARGEST} and {_LARGEST}"
    else:  # a loss may have overflowed
        is_sound = f"{name} <= 9e999 or {name} = '{_NAN}'"
    return f"not ({is_sound})" if column.is_optional else f"({is_sound}) is not 1"


def _rows(db: sqlite3.Connection, piece: _Piece, lines: str) -> Iterator[object]:
    table, columns = piece.table, _SCHEMA[piece.table][: piece.width]
    decode = _decoded.__wrapped__ if any(c.kind is dict for c in columns) else _decoded
    described = iter(decode(table, piece.width, lines))
    names = ", ".join(f"[{column.name}]" for column in columns if column.is_figure)
    db.text_factory = float  # the only text among sound figures is _NAN
    figures = zip(*db.execute(f"select {names} {piece.rows}") if names else (), strict=True)
    return map(_CLASSES[table], *(next(figures if c.is_figure else described) for c in columns))


@lru_cache(32)
def _decoded(table: str, width: int, lines: str) -> list[tuple[object, ...]]:
    """A piece's columns, but for its figures. Replicas share them, unless they can be changed."""
    return list(zip(*map(_decoder(table, width), lines.split("\n")), strict=True))


@cache
def _decoder(table: str, width: int) -> Callable[[str], tuple[object, ...]]:
    columns = [each for each in _SCHEMA[table][:width] if not each.is_figure]

    def decode(line: str) -> tuple[object, ...]:
        odd, *values = json.loads(line)
        if odd:
            raise ValueError(f"{table}.{odd} holds an impossible value")
        return tuple(map(partial(_value, table), columns, values))

    return decode if any(each.kind is dict for each in columns) else lru_cache(1 << 15)(decode)


def _value(table: str, column: _Column, stored: Any) -> object:
    value = json.loads(stored) if column.kind is dict else stored
    value = bool(value) if column.kind is bool and isinstance(value, int) else value
    if value is None and column.is_optional:
        return None
    if type(value) is not column.kind or not _has_sound_items(value, column):
        raise ValueError(f"{table}.{column.name} holds a value of the wrong type")
    allowed = _ALLOWED.get(column.name, range(_LARGEST) if column.kind is int else (value,))
    if value not in _ALLOWED.get(f"{table}.{column.name}", allowed):
        raise ValueError(f"{table}.{column.name} holds the impossible value {value!r:.40}")
    return sys.intern(value) if isinstance(value, str) else value


def _has_sound_items(value: object, column: _Column) -> bool:
    try:
        return column.kind is not dict or msgspec.convert(value, column.field.type) is not None
    except msgspec.ValidationError:
        return False
