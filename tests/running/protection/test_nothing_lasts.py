"""A job sees its own changes, and the folder is as it was afterwards."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from guarded import TRAINS_ALONE, check_to_its_end, old, python, started, state
from scripts import notes
from support import JOBS, fp4audit, needs_nsys

from fp4audit.capture.protection import protecting
from fp4audit.probe.plan import PLAN_VARIABLE, Plan

pytestmark = pytest.mark.usefixtures("work")
in_each_phase = pytest.mark.parametrize("phase", ["", TRAINS_ALONE], ids=["starting", "training"])
CHANGES = """
    echo new >out/last.pt;                      [ "$(cat out/last.pt)" = new ]
    echo more >>out/log;                        [ "$(tail -c 5 out/log)" = more ]
    echo new >draft; mv draft out/best.pt;      [ "$(cat out/best.pt)" = new ]
    truncate -s 2 out/data;                     [ "$(cat out/data)" = we ]
    sed -i s/weeks/days/ config;                grep -q days config
    echo new >far/away/link;                    [ "$(cat far/away/link)" = new ]
    ln linked twin; echo new >twin
    echo new >latest/model; ln -sfn out latest; [ -e latest/last.pt ]
    chmod 600 config; chmod 700 out; touch -d 2001-01-01 linked out
    printf '#!/bin/sh\\nexit 0' >tool; chmod +x tool; ./tool
    mkdir run.lock; mkfifo pipe
    mkdir -p new/step-5; echo new >new/step-5/model; chmod -R a-w new
    tar cf all.tar out; rm -r out; tar xf all.tar; [ "$(cat out/last.pt)" = new ]
    mv step-1 step-1.previous; mkdir step-1;    [ -z "$(ls -A step-1)" ]
    find . -name '*.pt' -delete;                [ ! -e out/best.pt ]
"""


@pytest.mark.parametrize(
    "options",
    [(), ("--rehearse", "0/8"), pytest.param(("--profiler", "nsys"), marks=needs_nsys)],
    ids=["check", "rehearsal", "nsys"],
)
@in_each_phase
def test_a_wrappers_changes_are_seen_and_do_not_last(phase, options):
    old("out/last.pt", "out/best.pt", "out/log", "out/data", "config", "linked", "step-1/model")
    old("far/away/file", "near/by/target")
    Path("far/away/link").symlink_to("../../near/by/target")
    Path("latest").symlink_to("step-1")
    before = state()

    check_to_its_end(phase + CHANGES, *options)

    assert state() == before
    assert not list(Path("../tmp").glob("fp4audit*"))


@in_each_phase
def test_a_job_that_enters_its_new_folder_knows_where_it_is(phase):
    old("config", "out")
    before = state()
    job = """
        import os
        top = os.getcwd()
        os.remove("out")
        os.makedirs("out/step-5")
        os.chdir("out/step-5")
        assert os.getcwd() == f"{top}/out/step-5"
        assert open(os.path.abspath("../../config")).read() == "weeks of training"
    """

    check_to_its_end(phase + python(job))

    assert state() == before


def test_what_was_made_before_training_still_serves():
    script = f"""
        mkdir out run.lock; echo $$ >run.lock/owner; echo 1 >out/index; ln -s out/index link
        exec 3>>out/log; echo before >&3
        {TRAINS_ALONE}
        echo after >&3; [ "$(echo $(cat out/log link))" = "before after 1" ]
        [ "$(echo * */*)" = "link out run.lock out/index out/log run.lock/owner" ]
        rm -r run.lock out link; [ -z "$(ls -A)" ]
    """

    check_to_its_end(script)

    assert state() == {}


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("ballast", [0, 20 << 20])
@in_each_phase
def test_a_state_database_keeps_its_rows(phase, mode, ballast):
    with closing(sqlite3.connect("state.db")) as database:
        database.executescript(
            f"pragma journal_mode = {mode}; create table run as select 2000 as step;"
            f"create table ballast as select zeroblob({ballast})"
        )
    before = state()
    job = """
        import os, sqlite3
        (writer := sqlite3.connect("state.db")).execute("update run set step = 12")
        writer.commit()
        assert sqlite3.connect("state.db").execute("select * from run").fetchall() == [(12,)]
        writer.execute("update run set step = 13")
        os._exit(0)
    """

    check_to_its_end(phase + python(job))

    assert state() == before


@in_each_phase
def test_filelock_gets_its_locks(phase):
    pytest.importorskip("filelock")
    old("earlier.lock", content="")
    job = python("""
        import filelock
        for name in ("earlier.lock", "first.lock", "new.lock"):
            with filelock.FileLock(name, timeout=5):
                pass
    """)

    check_to_its_end("touch first.lock\n" + phase + job)

    assert [path.name for path in Path().iterdir()] == ["earlier.lock"]


def test_a_data_set_that_is_opened_for_updating_is_copied_only_if_written():
    old("train.bin", content=bytes(32 << 20))
    before = state()
    job = """
        import mmap, os
        data = open("train.bin", "r+b", buffering=0)
        is_original = lambda: os.fstat(data.fileno()).st_ino == int(os.environ["INODE"])
        tokens = mmap.mmap(data.fileno(), 0)
        assert tokens[:4] == data.read(4) == bytes(4) and is_original()
        tokens[:2] = b"ab"
        tokens.flush()
        data.write(b"cd")
        assert open("train.bin", "rb").read(6) == b"ab\\0\\0cd" and not is_original()
    """

    check_to_its_end(python(job), env={"INODE": str(Path("train.bin").stat().st_ino)})

    assert state() == before


def test_numpy_and_dd_write_into_large_old_files():
    old("first.bin", "second.bin", content=bytes(20 << 20))
    before = state()
    job = """
        import numpy
        with open("first.bin", "r+b") as file:
            numpy.ones(2, "u1").tofile(file)
            file.seek(0)
            assert file.read(3) == b"\\1\\1\\0"
    """
    by_dd = "printf ab | dd of=second.bin conv=notrunc; [ $(head -c 2 second.bin) = ab ]"

    check_to_its_end(python(job) + by_dd)

    assert state() == before


@in_each_phase
def test_caches_stay_warm_but_keep_no_lock_or_checkpoint(phase):
    warm = [
        "../home/.cache/huggingface/hub/models--a--b/blobs/1",
        "../home/.cache/torch/hub/checkpoints/resnet.pth",
        "../home/.cache/torch_extensions/fused/fused.so",
        "../home/.triton/cache/1/kernel.cubin",
        "../scratch/new/inductor/ab/code.py",
    ]
    gone = ["../home/.cache/torch_extensions/fused/lock", "../home/.cache/chat/model_12.pt"]
    script = f"""
        export TORCHINDUCTOR_CACHE_DIR=$PWD/../scratch/new/inductor
        for file in {" ".join(warm + gone)}; do
            mkdir -p $(dirname $file); echo 1 | tee $file.tmp; mv $file.tmp $file
        done
    """

    result = check_to_its_end(phase + script)

    files = [path for top in ("home", "scratch") for path in Path("..", top).rglob("*")]
    assert sorted(str(path) for path in files if path.is_file()) == sorted(warm)
    assert "The job tried to write .../model_12.pt. " in notes(result)


@needs_nsys
def test_what_nsys_writes_is_not_the_jobs():
    result = check_to_its_end(TRAINS_ALONE, "--profiler", "nsys")

    assert "tried to" not in notes(result)
    assert list(Path("../home").iterdir()) == []


def test_keep_writes_lets_them_last():
    old("last.pt", "first.pt")

    result = check_to_its_end("echo new >last.pt; rm first.pt", "--keep-writes")

    assert {path.name: path.read_text() for path in Path().iterdir()} == {"last.pt": "new\n"}
    assert "will last" in result.stderr
    assert "tried to" not in notes(result)


def test_one_line_tells_what_all_turns_tried():
    old("last.pt", "first.pt", "data")
    job = """
        import os
        open("last.pt", "w").write("new"), os.remove("first.pt"), open("data", "r+").read()
        os.mkdir("out"), open(f"out/rank{os.environ['RANK']}.log", "w")
    """

    result = check_to_its_end(python(job), "--rehearse", "0,1/2")

    line = (
        "The job tried to replace last.pt; delete first.pt; write out/rank0.log, out/rank1.log. "
        "None of it lasts without --keep-writes."
    )
    saved = json.loads(fp4audit("report", "--format", "json", "../run.fp4audit").stdout)
    assert [note for note in result.json["notes"] if "tried" in note] == [line]
    assert line in saved["notes"]


@pytest.mark.parametrize("phase", [(), ("alone",)], ids=["starting", "training"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
def test_random_changes_look_as_they_do_unprotected(tmp_path, seed, phase):
    old("a/a", "a/b", "a/d/e", "b", "d/a/b")
    Path("link").symlink_to("a")
    shutil.copytree(".", tmp_path / "bare", symlinks=True)
    job = [sys.executable, "-I", str(JOBS / "random_changes.py"), str(seed), *phase]
    expected = subprocess.check_output(job, cwd=tmp_path / "bare", text=True)
    before, plan = state(), Plan(str(tmp_path / "run"), "none", protected=True)
    Path(plan.folder).mkdir()

    with protecting(plan) as protection, (tmp_path / "log").open("wb") as log:
        supervisor = protection.start(job, plan, {PLAN_VARIABLE: plan.encode()}, log)
        with supervisor:
            supervisor.wait(100)

    assert (tmp_path / "log").read_text() == expected
    assert state() == before


def test_every_format_tells_what_the_job_tried():
    old("last.pt")
    reports = [Path(f"../report.{end}") for end in ("txt", "json", "md", "html", "xml", "sarif")]

    check_to_its_end("rm last.pt", *(f"--output={report}" for report in reports))

    assert [path for path in reports if "The job tried to delete" not in path.read_text()] == []


def test_a_full_temporary_folder_is_named():
    mount = 'mount -t tmpfs -o size=200k tmpfs "$TMPDIR" && exec "$@"'
    under = ("unshare", "-Urm", "sh", "-c", mount, "sh")
    if not shutil.which("unshare") or subprocess.run([*under, "true"], check=False).returncode:
        pytest.skip("needs a user namespace")

    with started('echo new >last.pt; cat /dev/zero >"$TMPDIR/full"', under=under) as check:
        stderr = check.communicate(timeout=60)[1]

    assert f"temporary folder {os.environ['TMPDIR']} is full" in stderr
    assert state() == {}
