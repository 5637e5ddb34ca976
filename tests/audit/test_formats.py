"""What an earlier fp4audit wrote, or read as settings, still opens."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from support import ROOT, fp4audit

from fp4audit.audit import store
from fp4audit.bench import store as bench_store
from fp4audit.capture import run_folder
from fp4audit.probe.events import EVENTS
from fp4audit.readers.run_folder import RunFolder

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


def holds(whole, part):
    """Whether every value of one JSON document is in its place in another."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("version", range(1, bench_store.SCHEMA + 1))
def test_every_value_of_saved_results_is_read(version):
    path = FORMATS / f"v{version}.bench.json"

    result = fp4audit("bench", path, "--format", "json")

    stored = json.loads(path.read_text())
    assert (result.code, stored["schema"]) == (0, version)
    assert holds(result.json["record"], stored["record"])


@pytest.mark.parametrize("version", range(1, run_folder.FORMAT_VERSION + 1))
def test_every_event_of_a_run_is_read_and_judged(version, tmp_path):
    path = FORMATS / f"v{version}.run.tar.xz"
    shutil.unpack_archive(path, tmp_path)
    (manifest,) = tmp_path.rglob(run_folder.MANIFEST)

    records = RunFolder(manifest.parent).records
    result = fp4audit("report", "--format", "json", path)

    assert json.loads(manifest.read_text())["format"] == version
    for record in records:
        lines = (manifest.parent / f"{record.pid}.jsonl").read_text().splitlines()
        read = Counter({name: len(record.of(kind)) for name, kind in EVENTS.items()})
        assert read == Counter(json.loads(line)["event"] for line in lines)
    (finding,) = result.findings("precision-fallback")
    assert (result.code, result.gaps, result.json["numbers_judged"]) == (1, "", 1)
    assert (len(records) >= 2, finding["ranks"], len(finding["modules"])) == (True, [1], 8)
