"""The audit file: one SQLite table for each class of the model."""

import json
import math
import re
import sqlite3
import sys
import typing
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import Field, fields
from functools import cache, lru_cache, partial
from itertools import starmap
from operator import add, itemgetter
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
_ROWS_OF_A_PIECE = 2560
_LARGEST = 1 << 53
_NAN = "NaN"  # as text, since SQLite would store the number as NULL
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
    field: Field[object]

    @property
    def is_figure(self) -> bool:
        """Whether it differs between replicas. JSON would also round a float."""
        return self.kind is float or self.name == "rank"


def _columns(row_class: type) -> list[_Column]:
    columns = []
    for each in fields(row_class):
        options = typing.get_args(each.type)
        is_optional = type(None) in options
        kind = options[0] if is_optional else typing.get_origin(each.type) or each.type
        columns.append(_Column(each.name.rstrip("_"), typing.cast(type, kind), is_optional, each))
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


def lacks(audit: Audit, evidence: str) -> bool:
    """Whether an audit is older than this "table" or "table.column"."""
    return (audit.format or FORMAT_VERSION) < _SINCE[evidence]


def save(audit: Audit, path: Path) -> None:
    """Write the file whole or not at all. An older audit keeps its version, and so its lacks."""
    from sqlite_utils import Database  # slow to import, and most reports save nothing

    try:
        with (
            written_whole(path) as draft,
            # Nobody else knows of the draft, and Lustre is often mounted without locks.
            closing(sqlite3.connect(f"{draft.as_uri()}?nolock=1", uri=True)) as connection,
        ):
            database = Database(connection, execute_plugins=False)
            database.executescript(
                f"pragma page_size = 1024; pragma application_id = {APPLICATION_ID};"
                f"pragma user_version = {audit.format or FORMAT_VERSION}; pragma synchronous = off;"
                "pragma journal_mode = off;"
            )
            for name, columns in _SCHEMA.items():
                kinds = {each.name: str if each.kind is dict else each.kind for each in columns}
                rows = [audit.run] if name == "run" else getattr(audit, name)
                database.create_table(name, kinds).insert_all(
                    {each.name: _stored(getattr(row, each.field.name)) for each in columns}
                    for row in rows
                )
            connection.commit()
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"{path}: cannot write the audit: {error}") from error


def _stored(value: object) -> object:
    return _NAN if isinstance(value, float) and math.isnan(value) else value


def load(path: Path) -> Audit:
    try:
        if path.is_file():
            limits.require_small_file(path, limits.AUDIT_BYTES, "an audit")
        with sqlite_file.connect(path) as db:
            (version,) = db.execute("pragma user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path}: written by a newer fp4audit (format {version}; this one reads up to "
                    f"{FORMAT_VERSION}). Upgrade fp4audit."
                )
            version = max(version, 1)
            pieces = [piece for table in _SCHEMA for piece in _pieces(db, table, version)]
            tables: dict[str, list[Any]] = {table: [] for table in _SCHEMA}
            with sqlite_file.connect(path) as second, ThreadPoolExecutor(1) as helper:
                described = helper.map(partial(_descriptions, second), pieces)
                for piece, descriptions in zip(pieces, described, strict=True):
                    _require_sound_figures(db, piece)
                    tables[piece.table] += _rows(db, piece, descriptions)
            (run,) = tables.pop("run")
            return _with_prose_read(Audit(run, format=version, **tables))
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


def _pieces(db: sqlite3.Connection, table: str, version: int) -> list[_Piece]:
    """Cuts up a table, with the columns that the file's version must have and any more."""
    present = {name for (name,) in db.execute("select name from pragma_table_info(?)", (table,))}
    width = sum(c.name in present or _SINCE[f"{table}.{c.name}"] <= version for c in _SCHEMA[table])
    ranges = sqlite_file.rowid_ranges(db, table, _ROWS_OF_A_PIECE) if width else []
    return [_Piece(table, width, f"from [{table}] where {rowids}") for rowids in ranges]


def _descriptions(db: sqlite3.Connection, piece: _Piece) -> list[str]:
    """For each row, all but its figures as JSON. Ranks repeat them, so few need decoding."""
    names = (f"[{c.name}]" for c in _SCHEMA[piece.table][: piece.width] if not c.is_figure)
    query = f"select group_concat(json_array({', '.join(names)}), char(10)) {piece.rows}"
    (lines,) = db.execute(query).fetchone()
    return lines.split("\n") if lines else []


def _require_sound_figures(db: sqlite3.Connection, piece: _Piece) -> None:
    """Refuses impossible figures, in SQL, which is faster than a look at their types in Python."""
    if figures := [each for each in _SCHEMA[piece.table][: piece.width] if each.is_figure]:
        cases = (f"when {_is_odd(piece.table, each)} then '{each.name}'" for each in figures)
        query = f"select case {' '.join(cases)} end as odd {piece.rows} and odd notnull limit 1"
        for (name,) in db.execute(query):
            raise ValueError(f"{piece.table}.{name} holds an impossible value")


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


def _rows(db: sqlite3.Connection, piece: _Piece, descriptions: list[str]) -> Iterator[object]:
    table, columns = piece.table, _SCHEMA[piece.table][: piece.width]
    values = map(_decoder(table, piece.width), descriptions)
    if figures := [column for column in columns if column.is_figure]:
        names = ", ".join(f"[{column.name}]" for column in figures)
        db.text_factory = float  # the only text among sound figures is _NAN
        rows = db.execute(f"select {names} {piece.rows}").fetchall()
        db.text_factory = str
        as_read = sorted(columns, key=lambda column: column.is_figure)
        values = map(itemgetter(*map(as_read.index, columns)), map(add, values, rows))
    return starmap(_CLASSES[table], values)


@cache
def _decoder(table: str, width: int) -> Callable[[str], tuple[object, ...]]:
    columns = [each for each in _SCHEMA[table][:width] if not each.is_figure]

    def decode(line: str) -> tuple[object, ...]:
        return tuple(map(partial(_value, table), columns, json.loads(line)))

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
