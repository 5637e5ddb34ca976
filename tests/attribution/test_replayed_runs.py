"""Real runs on a GPU, replayed from their traces down to layers and passes."""

import json
import lzma
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from cases import CASES, assert_expected
from support import ROOT, RUNS, fp4audit, real

from fp4audit.audit import store
from fp4audit.audit.model import NUMBERS_ASKED
from fp4audit.capture.run_folder import MANIFEST, NSYS_EXPORT
from fp4audit.probe.events import Instructions, UnusedWeights

ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in sorted(RUNS.glob("*.tar.xz"))}


def report(path, *options):
    return fp4audit("report", "--format", "json", *options, path)


def rows(result):
    keys = ("rank", "module", "pass", "m", "k", "n", "calls", "dispatched", "executed")
    return [tuple(gemm[key] for key in keys) for gemm in result.json["gemms"]]


@pytest.mark.parametrize("name", sorted(ARCHIVES.keys() & CASES.keys()))
def test_a_run_has_the_verdict_and_the_gemms_of_its_example(name):
    words = CASES[name]["run"].split()

    result = report(ARCHIVES[name], *(words[:2] if words[0] == "--expect" else []))

    assert_expected(CASES[name], result)
    # The recording is of another run, on another GPU.
    assert rows(result) == rows(report(real(name)))


def test_a_run_gives_what_check_saved_of_it(tmp_path):
    report(ARCHIVES["two_ranks"], "--save", tmp_path / "again")

    saved = store.load(ROOT / "tests" / "data" / "formats" / "v3.fp4audit")
    again = store.load(tmp_path / "again")
    assert len(saved.samples) > 10
    # The first audits of format 3 did not say whether the numbers were asked for.
    assert replace(again, format=saved.format) == replace(saved, options=[NUMBERS_ASKED[True]])


def test_the_runs_are_small_and_scrubbed():
    assert sum(path.stat().st_size for path in ARCHIVES.values()) < 3_000_000
    for path in ARCHIVES.values():
        contents = lzma.decompress(path.read_bytes())
        assert not re.search(rb"/(tmp|home|root|opt|usr|work)/|PATH|GPU-[0-9a-f]{8}", contents)


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVES["compiled"], tmp_path, filter="data")
    return tmp_path / "runs" / "0"


def drop_sites(text):
    return "".join(line for line in text.splitlines(True) if '"Site", "id": 3,' not in line)


@pytest.mark.parametrize(
    ("file", "spoil", "code", "cause"),
    [
        ("*.jsonl", lambda text: text.replace('"k": ', '"k": "x", "_": ', 1), 3, "is damaged"),
        ("*.jsonl", lambda text: text[: len(text) // 8], 3, "record is cut short"),
        ("*.jsonl", drop_sites, 3, "lacks GEMMs that the trace holds"),
        ("*.jsonl", None, 3, "after 0 of 12 steps"),
        ("*.sqlite", None, 3, "recorded no kernels"),
        ("*.json", lambda text: text[:-9], 2, "cannot be read"),
        ("*.json", lambda text: text.replace('"format": 1', '"format": 99'), 2, "newer fp4audit"),
    ],
)
def test_a_damaged_run_never_passes(folder, file, spoil, code, cause):
    assert report(folder).code == 0
    (path,) = folder.glob(file)
    path.write_text(spoil(path.read_text())) if spoil else path.unlink()

    result = report(folder)

    assert (result.code, cause in json.dumps(result.json)) == (code, True), result.stdout[:2000]


ELEMENTWISE = Instructions("_fwd_kernel", None)


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([], 3),
        ([ELEMENTWISE], 0),
        ([ELEMENTWISE, Instructions("_fwd_kernel", "bf16")], 3),
        ([ELEMENTWISE, UnusedWeights(["layers.0.gate"])], 3),
    ],
)
def test_an_unknown_kernel_is_no_suspect_if_its_code_has_no_product(folder, events, code):
    """Constructed: the compiler's kernels take twice as long, under a name that says nothing."""
    with closing(sqlite3.connect(folder / NSYS_EXPORT)) as trace, trace:
        trace.execute("update StringIds set value = '_fwd_kernel' where value like 'triton%'")
        trace.execute(
            "update CUPTI_ACTIVITY_KIND_KERNEL set end = 2 * end - start "
            "where demangledName in (select id from StringIds where value = '_fwd_kernel')"
        )
    (record,) = folder.glob("*.jsonl")
    record.write_text(record.read_text() + "".join(event.encode() for event in events))
    saved = folder.parent / "saved.fp4audit"

    results = report(folder, "--save", saved), report(saved)

    assert {(x.code, "unknown purpose" in x.stdout) for x in results} == {(code, bool(code))}


def test_a_cut_archive_is_refused(tmp_path):
    whole = lzma.decompress(ARCHIVES["compiled"].read_bytes())
    (tmp_path / "cut.tar").write_bytes(whole[: len(whole) // 2])

    result = report(tmp_path / "cut.tar")

    assert (result.code, "cut short" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("is_own", "moved_kernel", "is_shared"),
    [(True, None, False), (True, "min", False), (True, "max", True), (False, None, True)],
)
def test_the_jobs_own_idle_process_does_not_share_its_gpu(
    tmp_path, is_own, moved_kernel, is_shared
):
    """Constructed: a second process, which may have run the trace's first or last kernel."""
    shutil.unpack_archive(ROOT / "tests" / "data" / "step" / "clean_bf16.tar.xz", tmp_path)
    (path,) = tmp_path.rglob(MANIFEST)
    (pid,) = (int(record.stem) for record in path.parent.glob("*.jsonl"))
    manifest = json.loads(path.read_text()) | {"constructed": "a second process was added"}
    for reading in manifest["readings"]:
        reading["bytes_by_pid"] = {pid: 1 << 30, pid + 1: 1 << 20}
        reading["own_pids"] = [pid, pid + 1] if is_own else [pid]
    path.write_text(json.dumps(manifest))
    if moved_kernel:
        table = "CUPTI_ACTIVITY_KIND_KERNEL"
        with closing(sqlite3.connect(path.with_name(NSYS_EXPORT))) as trace, trace:
            trace.execute(
                f"update {table} set globalPid = globalPid + (1 << 24) "
                f"where start = (select {moved_kernel}(start) from {table})"
            )

    result = report(path.parent, "--expect", "bf16")

    assert result.json["ranks"][0]["shares_gpu"] == is_shared
    assert ("host-bound" in result.json["unjudged"]) == is_shared
