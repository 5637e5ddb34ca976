"""The audit file: one SQLite table for each class of the model."""

import json
import os
import sqlite3
import sys
import typing
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from fp4audit.audit.model import Audit, Run
from fp4audit.errors import InputError
from fp4audit.readers import SQLITE_MAGIC

SUFFIX = ".fp4audit"
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"FP4A", "big")
# The list fields of an audit, with the class of their rows.
TABLES: dict[str, type] = {
    name: typing.get_args(hint)[0]
    for name, hint in typing.get_type_hints(Audit).items()
    if name != "run"
}


def save(audit: Audit, path: Path) -> None:
    """Write the file whole or not at all."""
    from sqlite_utils import Database  # slow to import, and most reports save nothing

    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with closing(sqlite3.connect(partial)) as connection:
            database = Database(connection, execute_plugins=False)
            database.executescript(
                f"pragma page_size = 1024; pragma application_id = {APPLICATION_ID};"
                f"pragma user_version = {FORMAT_VERSION}; pragma synchronous = off;"
            )
            _write_table(database, "run", Run, [audit.run])
            for name, row_class in TABLES.items():
                _write_table(database, name, row_class, getattr(audit, name))
            connection.commit()
        partial.replace(path)
    except (OSError, sqlite3.Error) as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"{path}: cannot write the audit: {error}") from error


def is_audit(header: bytes) -> bool:
    """Whether a file that starts with these 100 bytes is an audit."""
    return header.startswith(SQLITE_MAGIC) and header[68:72] == b"FP4A"


def load(path: Path) -> Audit:
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            (version,) = connection.execute("pragma user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path}: written by a newer fp4audit (format {version}; this one reads up to "
                    f"{FORMAT_VERSION}). Upgrade fp4audit."
                )
            (run,) = _read_table(connection, "run", Run)
            return Audit(
                run, **{name: _read_table(connection, name, cls) for name, cls in TABLES.items()}
            )
    except (sqlite3.Error, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: the audit file is damaged: {error}") from error


def _columns(row_class: type) -> dict[str, tuple[type, bool]]:
    """Each column's type, and whether it may be null."""
    columns = {}
    for column in fields(row_class):
        options = typing.get_args(column.type)
        is_optional = type(None) in options
        base = options[0] if is_optional else typing.get_origin(column.type) or column.type
        columns[column.name.rstrip("_")] = (typing.cast(type, base), is_optional)
    return columns


def _write_table(database: Any, name: str, row_class: type, rows: list[Any]) -> None:
    columns = _columns(row_class)
    table = database.create_table(
        name, {c: str if t is dict else t for c, (t, _) in columns.items()}
    )
    attributes = dict(zip(columns, (column.name for column in fields(row_class)), strict=True))
    table.insert_all(
        {c: getattr(row, attribute) for c, attribute in attributes.items()} for row in rows
    )


def _read_table(connection: sqlite3.Connection, name: str, row_class: type) -> list[Any]:
    columns = _columns(row_class)
    selected = ", ".join(f"[{column}]" for column in columns)
    rows = connection.execute(f"select {selected} from [{name}] order by rowid").fetchall()
    decoded = [
        _decode(f"{name}.{column}", values, *columns[column])
        for column, values in zip(columns, zip(*rows, strict=True), strict=bool(rows))
    ]
    return [row_class(*values) for values in zip(*decoded, strict=True)]


def _decode(column: str, values: tuple[Any, ...], kind: type, is_optional: bool) -> list[Any]:
    stored = {bool: int, dict: str}.get(kind, kind)
    if not set(map(type, values)) <= ({stored, type(None)} if is_optional else {stored}):
        raise ValueError(f"{column} holds a value of the wrong type")
    # Equal values share one object: a thousand ranks repeat the same names and shapes.
    convert: dict[type, Callable[[Any], Any]] = {str: sys.intern, bool: bool, dict: _json_object}
    decode = convert.get(kind, kind)
    shared = {value: None if value is None else decode(value) for value in set(values)}
    return [shared[value] for value in values]


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("a JSON column holds no object")
    return value
