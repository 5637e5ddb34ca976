"""A kept run gives the audit that `check` gave. The jobs are real, on the CPU."""

import lzma
import shutil
import socket
import tarfile

import pytest
from support import JOBS, fp4audit, needs_nsys, needs_torch

from fp4audit.audit import store

pytestmark = needs_torch
CHECK = ("check", "--format", "json", "--save", "run.fp4audit", "--keep-trace")


@pytest.fixture(scope="module", params=[pytest.param("nsys", marks=needs_nsys), "torch"])
def checked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    options = ("--profiler", request.param, "--share", "shared.tar.xz")
    job = (JOBS / "tiny.py", "crash", 10, "--token", "canary")
    return folder, fp4audit(*CHECK, *options, *job, cwd=folder, env={"API_TOKEN": "canary"})


@pytest.mark.parametrize("form", ["run.trace", "packed.tar.gz", "shared.tar.xz"])
def test_every_form_gives_the_same_audit(checked, form, tmp_path):
    folder, result = checked
    shutil.make_archive(folder / "packed", "gztar", folder, "run.trace")

    again = fp4audit("report", "--format", "json", "--save", tmp_path / "again", folder / form)

    assert result.json["gemms"] and "the data ran out" in result.gaps
    assert (again.code, again.json) == (result.code, result.json)
    assert store.load(tmp_path / "again") == store.load(folder / "run.fp4audit")


def test_the_shared_form_holds_no_environment_path_or_output(checked, tmp_path):
    folder, _ = checked
    fp4audit("report", "--share", tmp_path / "later.tar.xz", folder / "run.trace")

    for archive in (folder / "shared.tar.xz", tmp_path / "later.tar.xz"):
        contents = lzma.decompress(archive.read_bytes())
        private = ("canary", "PATH=", "/home/", str(folder), str(JOBS), "finished step")
        assert b"tiny.py" in contents
        assert [text for text in private if text.encode() in contents] == []
        assert f'"{socket.gethostname()}"'.encode() not in contents


def test_a_kept_run_replaces_the_one_before_it_whole(checked, tmp_path):
    shutil.copytree(checked[0] / "run.trace", tmp_path / "run.trace")

    result = fp4audit(*CHECK, "--", "true", cwd=tmp_path)

    assert not list((tmp_path / "run.trace").glob("*.jsonl"))
    assert fp4audit("report", "--format", "json", tmp_path / "run.trace").json == result.json


def test_a_folder_that_is_no_run_is_left_alone(tmp_path):
    (tmp_path / "run.trace").mkdir()
    (tmp_path / "run.trace" / "notes.txt").write_text("mine")

    result = fp4audit(*CHECK, "--", "true", cwd=tmp_path)

    (kept,) = tmp_path.glob("run-*.trace")
    assert kept.name in result.stderr
    assert [path.name for path in (tmp_path / "run.trace").iterdir()] == ["notes.txt"]


def test_an_archive_cannot_write_outside_its_folder(checked, tmp_path):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        for file in (checked[0] / "run.trace").iterdir():
            archive.add(file, f"{'../' * 9}{tmp_path}/escaped/{file.name}")

    result = fp4audit("report", "--format", "json", tmp_path / "odd.tar")

    assert result.json == checked[1].json
    assert not (tmp_path / "escaped").exists()
