"""Files that cannot be read. All are constructed, most by damaging a recording."""

import gzip
import io
import os
import random
import resource
import sqlite3
import subprocess
import tarfile
from contextlib import closing

import pytest
from click.testing import CliRunner
from support import FP4AUDIT, RECORDINGS, fp4audit, real
from traces import FP8, ConstructedKineto, contents, recorded, write

from fp4audit.cli import main

EXPORT, SUMMARY = "te_fp8_healthy.sqlite", "te_fp8_one_layer_bf16.kern_sum.csv"
LOG = "te_fp8_one_layer_bf16.cublaslt.log"
REPORT_HEADER = b"NVIDIA Tegra Profiler Report 1.\n\0"


def kineto():
    trace = ConstructedKineto(distributedInfo={"rank": 0, "world_size": 1})
    with trace.operator("aten::mm", [[8, 8], [8, 8]], ["float", "float"]):
        trace.kernel(FP8, inside=["fc1"])
    return trace.text().encode()


def tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("trace"))
    return buffer.getvalue()


def newer_audit():
    data = next(RECORDINGS.glob("*.fp4audit")).read_bytes()
    return data[:60] + (99).to_bytes(4, "big") + data[64:]


def bomb(start, filler):
    return gzip.compress(start) + gzip.compress(filler * 2**20) * 1024


BAD = {
    "empty": (lambda: b"", "is empty"),
    "empty inside": (lambda: gzip.compress(b""), "is empty"),
    "noise": (lambda: random.Random(0).randbytes(5000), "not a known format"),
    "prose": (lambda: b"Dear diary,\n", "nothing to judge"),
    "other JSON": (lambda: b'{"loss": [1, 2]}', "not a trace of PyTorch's profiler"),
    "browser trace": (lambda: b'{"traceEvents": [{"cat": "v8"}]}', "not a trace of PyTorch's"),
    "tar": (tar, "the archive holds no"),
    "cut export": (lambda: contents(EXPORT)[:500_000], "cut short"),
    "cut export inside": (lambda: gzip.compress(contents(EXPORT)[:500_000]), "cut short"),
    "cut xz": (lambda: recorded(EXPORT).read_bytes()[:100_000], "cut short"),
    "cut JSON": (lambda: kineto()[:-30], "cut short"),
    "cut summary": (lambda: contents(SUMMARY)[:400], "line 3 is cut short"),
    "cut log": (lambda: contents(LOG)[:900], "line 2 is cut short"),
    "wrong checksum": (lambda: gzip.compress(kineto())[:-8] + bytes(8), "cannot be unpacked"),
    "corrupt export": (lambda: contents(EXPORT)[:100].ljust(1_600_000, b"x"), "damaged"),
    "corrupt JSON": (lambda: kineto().replace(b'"ts"', b"ts", 1), "damaged JSON at line 1"),
    "event without time": (lambda: kineto().replace(b'"ts"', b'"t"'), "event 1 has no 'ts'"),
    "text for a count": (lambda: contents(SUMMARY).replace(b",216,", b",many,"), "line 2: 'many'"),
    "another nsys report": (lambda: b"Time (%),Total Time (ns),Num Calls,Name\n", "no table with"),
    "deep arrays": (lambda: b"[" * 200_000, "nested too deeply"),
    "deep events": (lambda: b'{"traceEvents": [' + b'{"a":' * 200_000, "nested too deeply"),
    "JSON bomb": (lambda: bomb(b'{"traceEvents": [', b" "), "past the limit of 200 times"),
    "export bomb": (lambda: bomb(contents(EXPORT)[:100], b"\0"), "past the limit of 200 times"),
    "newer audit": (newer_audit, "newer fp4audit"),
}


def assert_refused(path, cause, *arguments):
    before = path.read_bytes()
    result = fp4audit("report", *arguments, path)
    assert (result.code, result.stdout) == (2, "")
    message = result.stderr.splitlines()[-1]
    assert str(path) in message and cause in message
    assert "Traceback" not in result.stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, kind):
    make, cause = BAD[kind]
    assert_refused(write(tmp_path / "input", make()), cause)


def test_another_programs_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        db.execute("CREATE TABLE runs (loss)")
    assert_refused(tmp_path / "runs.db", "not an Nsight Systems export")


@pytest.mark.parametrize(
    ("sql", "column"),
    [
        ("update gemms set calls = 0", "gemms.calls"),
        ("update gemms set m = -m", "gemms.m"),
        ("update gemms set pass = 'bprop'", "gemms.pass"),
        ("update gemms set gemm_us = -1", "gemms.gemm_us"),
        ("update kernels set role = 'routing'", "kernels.role"),
        ("update kernels set total_us = null", "kernels.total_us"),
        ("update ranks set rank = 1", "steps.rank"),
        ("update ranks set busy_us = 9e999", "ranks.busy_us"),
        ("update steps set loss = 'low'", "steps.loss"),
        ("update run set world_size = 1e12", "run.world_size"),
        ("update run set versions = json_object('torch', 2)", "run.versions"),
    ],
)
def test_an_odd_value_in_an_audit(tmp_path, sql, column):
    assert_refused(changed_audit(tmp_path, sql), f"damaged: {column} holds")


def test_a_loss_that_overflowed_is_no_damage(tmp_path):
    assert fp4audit("report", changed_audit(tmp_path, "update steps set loss = -9e999")).code == 0


def changed_audit(folder, sql):
    path = write(folder / "changed.fp4audit", real("clean_current").read_bytes())
    with closing(sqlite3.connect(path)) as db:
        db.executescript(sql)
    return path


TORCH_HEADER = b"Name Self CPU % Self CUDA # of Calls\n"
TORCH_ROW = b"k" * 400 + b" 0% 0.0us 0% 0.0us 0.0us 1.0us 1% 1.0us 1.0us 1\n"
EXPANDING = {
    "summary": (b"Time (%),Total Time (ns),Instances,Name\n", b"0.0,1000,1," + b"k" * 400 + b"\n"),
    "table": (TORCH_HEADER, TORCH_ROW),
    "tables": (TORCH_HEADER, TORCH_HEADER),
    "JSON value": (b'{"other": [', b"[],"),
}


@pytest.mark.parametrize("kind", EXPANDING)
def test_a_small_file_that_expands_hugely_is_refused_in_modest_memory(tmp_path, kind):
    start, row = EXPANDING[kind]
    megabyte = gzip.compress(row * (2**20 // len(row)))

    done = subprocess.run(
        [*FP4AUDIT, "report", write(tmp_path / "small.gz", gzip.compress(start) + megabyte * 400)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )

    assert (done.returncode, "small.gz: too large" in done.stderr) == (2, True)


def test_a_name_that_is_too_long():
    result = fp4audit("report", "a" * 300 + ".sqlite")
    assert (result.code, "File name too long" in result.stderr) == (2, True)


def test_an_audit_and_a_trace_are_not_one_job():
    assert_refused(recorded(EXPORT), "one kind at a time", next(RECORDINGS.glob("*.fp4audit")))


def test_an_nsys_that_is_too_old(tmp_path):
    script = '#!/bin/sh\n[ "$1" = --version ] && echo 2023.1.2 && exit\n'
    script += 'echo "The report was made by a newer version." >&2; exit 1\n'
    old_nsys = write(tmp_path / "nsys", script)
    old_nsys.chmod(0o755)
    path = write(tmp_path / "new.nsys-rep", REPORT_HEADER)
    assert_refused(path, "nsys 2023.1.2 is too old", "--nsys", old_nsys)


@pytest.mark.parametrize("name", [EXPORT, SUMMARY, LOG, "kineto"])
def test_random_damage_never_gives_a_traceback(tmp_path, name):
    original = kineto() if name == "kineto" else contents(name)[: 20_000 if name == LOG else None]
    chance = random.Random(name)
    for _ in range(40):
        data = bytearray(original)
        for _ in range(chance.choice((1, 3, 1 + len(data) // 5000))):
            data[chance.randrange(len(data))] = chance.choice(b'\0\xff"[{,.-09e\n')
        result = CliRunner().invoke(main, ["report", str(write(tmp_path / "damaged", bytes(data)))])
        assert isinstance(result.exception, SystemExit | None), result.exc_info
