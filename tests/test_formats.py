"""What an earlier fp4audit wrote, or read as settings, still opens."""

import json
import sqlite3
from contextlib import closing

import pytest
from support import ROOT, fp4audit

from fp4audit.audit import store

FORMATS = ROOT / "tests" / "data" / "formats"
each_version = pytest.mark.parametrize("version", range(1, store.FORMAT_VERSION + 1))


def as_stored(row, column, stored):
    value = getattr(row, "pass_" if column == "pass" else column)
    return value == (json.loads(stored) if isinstance(value, dict) else stored)


@each_version
def test_every_value_of_an_audit_file_is_read(version):
    path = FORMATS / f"v{version}.fp4audit"

    audit = store.load(path)

    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        assert database.execute("pragma user_version").fetchone()[0] == version
        tables = database.execute("select name from sqlite_master where type = 'table'").fetchall()
        assert "gemms" in [table for (table,) in tables]
        for (table,) in tables:
            rows = [audit.run] if table == "run" else getattr(audit, table)
            stored = database.execute(f"select * from [{table}] order by rowid")
            for row, values in zip(rows, map(dict, stored), strict=True):
                assert all(as_stored(row, *item) for item in values.items()), (table, values)


@each_version
def test_settings_mean_what_they_did(version):
    audit, settings = FORMATS / f"v{version}.fp4audit", FORMATS / "v1.toml"

    assert fp4audit("report", audit).code == 1
    result = fp4audit("report", "--config", settings, audit)
    assert result.code == 0
    assert "8 layers waived (rank 1 has no recipe)" in result.text
