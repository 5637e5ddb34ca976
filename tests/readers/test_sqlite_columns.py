"""Whole columns against SQLite's own rows."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4audit.errors import InputError
from fp4audit.readers import sqlite_columns
from fp4audit.readers.sqlite_columns import open_database

CREATE = "CREATE TABLE t (a INTEGER, skipped, label TEXT, b INTEGER);"
INSERT = "INSERT INTO t (rowid, a, skipped, label, b) VALUES (?, ?, ?, ?, ?)"


def write(path, rows, before=CREATE, after="", insert=INSERT):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA synchronous = OFF;" + before)
        db.executemany(insert, rows)
        db.commit()
        db.executescript(after)
    return path


def decoded(path):
    with open_database(path) as db:
        (b, a, label), strings = db.columns("t", ["b", "a"], text="label")
    labels = [strings[code] for code in label]
    return list(zip(a.tolist(), b.tolist(), labels, strict=True))


def selected(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(
            "SELECT ifnull(a, -1), ifnull(b, -1), ifnull(label, '') FROM t"
        ).fetchall()


INTEGERS = st.integers(0, 63).flatmap(lambda bits: st.integers(-(2**bits), 2**bits - 1))
TEXTS = st.builds(
    str.__mul__,
    st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=6),
    st.sampled_from([1, 20, 900]),
)
ROWS = st.tuples(
    INTEGERS,
    st.none() | INTEGERS,
    st.none() | INTEGERS | st.floats() | st.binary() | TEXTS,
    st.none() | TEXTS,
    st.none() | INTEGERS,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(ROWS, max_size=40, unique_by=lambda row: row[0]), st.sampled_from([512, 65_536]))
def test_agrees_with_sqlite(tmp_path_factory, rows, page_size):
    path = tmp_path_factory.mktemp("db") / "t.sqlite"
    write(path, rows, before=f"PRAGMA page_size = {page_size};" + CREATE)
    assert decoded(path) == selected(path)


def numbered(count):
    return [(row, row * row, None, f"range {row % 11}", row % 3) for row in range(1, count + 1)]


def test_a_deep_tree_of_many_blocks_with_deleted_rows(tmp_path):
    path = write(
        tmp_path / "t.sqlite",
        numbered(150_000),
        before="PRAGMA page_size = 512;" + CREATE,
        after="DELETE FROM t WHERE rowid % 7 = 0 OR rowid BETWEEN 500 AND 9000",
    )
    assert decoded(path) == selected(path)


def test_common_long_values_stay_apart_from_the_digits_that_stand_for_them(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_columns, "_PIECE_ROWS", 7)
    values = [2**48, 2**48 + 1, 2**48, 0, 2**48 + 1, 1, 2, None, -(2**48), 2**48]
    rows = [(row, values[row % 10], None, "x", values[row % 3]) for row in range(500)]
    path = write(tmp_path / "t.sqlite", rows)
    assert decoded(path) == selected(path)


@pytest.mark.parametrize(
    "before",
    [
        "PRAGMA encoding = 'UTF-16le';" + CREATE,
        "PRAGMA auto_vacuum = FULL;" + CREATE,
        "PRAGMA journal_mode = WAL;" + CREATE,
        CREATE.replace("a INTEGER", "a INTEGER PRIMARY KEY"),
        CREATE.replace("skipped", "twice AS (2 * a), skipped"),
    ],
)
def test_other_kinds_of_file_and_table(tmp_path, before):
    rows = [row[1:] for row in numbered(500)]
    insert = "INSERT INTO t (a, skipped, label, b) VALUES (?, ?, ?, ?)"
    path = write(tmp_path / "t.sqlite", rows, before=before, insert=insert)
    assert decoded(path) == [(a, b, label) for a, _, label, b in rows]


def test_rows_older_than_a_column_take_its_default(tmp_path):
    path = write(
        tmp_path / "t.sqlite",
        [(1, "old")],
        before="CREATE TABLE t (a INTEGER, label TEXT);",
        insert="INSERT INTO t VALUES (?, ?)",
        after="ALTER TABLE t ADD b INTEGER DEFAULT 42; INSERT INTO t VALUES (2, 'new', 7)",
    )
    assert decoded(path) == [(1, 42, "old"), (2, 7, "new")]


@pytest.mark.parametrize("value", [1.5, "soon"])
def test_a_value_that_is_no_integer_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"t\.a holds a value that is no integer"):
        decoded(write(tmp_path / "t.sqlite", [(1, value, None, "x", 0)]))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 511), st.binary(max_size=12))))
def test_damage_raises_nothing_but_an_input_error(tmp_path_factory, damage):
    path = tmp_path_factory.mktemp("db") / "t.sqlite"
    write(path, numbered(400), before="PRAGMA page_size = 512;" + CREATE)
    with path.open("r+b") as file:
        for page, offset, junk in damage:
            file.seek(512 * page + offset)
            file.write(junk)
    try:
        decoded(path)
    except InputError as error:
        assert str(path) in str(error)


def test_rows_in_the_write_ahead_log_are_read(tmp_path):
    path = write(tmp_path / "t.sqlite", numbered(3), before="PRAGMA journal_mode = WAL;" + CREATE)
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("INSERT INTO t VALUES (7, NULL, 'late', 8)")
        writer.commit()

        assert decoded(path)[3:] == [(7, 8, "late")]
