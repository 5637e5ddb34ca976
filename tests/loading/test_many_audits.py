"""Audits are read ahead of their turn, and share what they decode. All are constructed."""

import sqlite3
from contextlib import closing

import pytest
from jobs.replayed_check import as_rank
from support import fp4audit, recording

from fp4audit.audit import store
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job


def tasks(folder, count):
    source, paths = recording("clean_current"), [folder / f"{n}.fp4audit" for n in range(count)]
    for rank, path in enumerate(paths):
        store.save(as_rank(source, rank, count), path)
    return paths


def change(path, statements):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statements)


def test_each_audit_keeps_its_own_values_and_its_place(tmp_path):
    paths = tasks(tmp_path, 4)
    change(paths[1], "update gemms set gemm_us = 0.1 + 0.2 where rowid = 1")
    change(paths[2], "update gemms set executed = 'fp16' where rowid = 1")
    paths[2] = paths[2].rename(tmp_path / "not read ahead")
    expected = recording("clean_current").gemms

    gemms = load_job(paths, Classifier()).gemms

    own = expected[0].gemm_us, expected[0].executed
    assert [(g.rank, g.gemm_us, g.executed) for g in gemms[:: len(expected)]] == [
        (0, *own),
        (1, 0.1 + 0.2, own[1]),
        (2, own[0], "fp16"),
        (3, *own),
    ]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ("update gemms set gemm_us = -1", "gemms.gemm_us holds an impossible value"),
        ("update gemms set rank = 0", "gemms.rank holds an impossible value"),
        ("pragma user_version = 99", "written by a newer"),
    ],
)
def test_an_error_names_its_own_file(tmp_path, damage, said):
    paths = tasks(tmp_path, 3)
    change(paths[1], damage)

    for given in (paths, [tmp_path]):
        result = fp4audit("report", *given)

        assert (result.code, said in result.stderr) == (2, True), result.stderr
        assert f"error: {paths[1]}: " in result.stderr


def test_a_large_audit_is_read_whole(tmp_path):
    job, path = recording("deep"), tmp_path / "large.fp4audit"
    job.gemms *= 6
    store.save(job, path)

    assert path.stat().st_size > 1 << 20
    assert store.load(path) == job


def test_a_change_to_one_audit_reaches_no_other():
    recording("clean_current").run.versions["torch"] = "changed"

    assert recording("clean_current").run.versions["torch"] != "changed"
