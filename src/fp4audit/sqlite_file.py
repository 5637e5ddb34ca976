"""Opens a SQLite file for reading, and cuts its tables into pieces for several threads."""

import sqlite3
from contextlib import closing
from pathlib import Path

MAGIC = b"SQLite format 3\0"


def connect(path: Path) -> "closing[sqlite3.Connection]":
    """Opens a file read-only, without locks or side files unless a write-ahead log needs them."""
    path = path.resolve()
    has_log = path.with_name(f"{path.name}-wal").exists()
    uri = f"{path.as_uri()}?mode=ro&immutable={not has_log:d}"
    db = sqlite3.connect(uri, uri=True, check_same_thread=False)
    db.execute(f"pragma mmap_size = {1 << 40}")
    return closing(db)


def rowid_ranges(db: sqlite3.Connection, table: str, rows: int) -> list[str]:
    """Conditions that cut a table into pieces of about so many rows, in order."""
    ends = (f"(select {end}(rowid) from [{table}])" for end in ("min", "max"))
    pages = "page_count * page_size from pragma_page_count, pragma_page_size"
    first, last, size = db.execute(f"select {', '.join(ends)}, {pages}").fetchone()
    if first is None:
        return []
    # Rowids may lie far apart, but every row takes up some of the file.
    step = rows * ((last - first) // size + 1)
    lows = range(first, last + 1, step)
    return [f"rowid between {low} and {min(low + step - 1, last)}" for low in lows]
