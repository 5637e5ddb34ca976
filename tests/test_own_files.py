"""No output overwrites an input, none outlives its run, and no broken stream loses one."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from scripts import CHECK, write
from support import FP4AUDIT, fp4audit, real

import fp4audit as api

needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "job.json", "last.ckpt", "traces/rank0.json", "fp4audit.toml"):
        write(tmp_path, name, "# mine\n")
    shutil.copyfile(real("clean_current"), "run.fp4audit")
    Path("soft.json").symlink_to("run.fp4audit")
    Path("hard.json").hardlink_to("fp4audit.toml")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "report -o job.json job.json",
        "report --save run.fp4audit run.fp4audit",
        "report -o soft.json run.fp4audit",
        "report -o hard.json run.fp4audit",
        "report -o traces/rank0.json traces",
        "report -o new.json --save traces/../new.json run.fp4audit",
        "check --save train.py train.py",
        "check --save last.ckpt train.py",
        "check -o job.json train.py --config=job.json",
        "check --save new.tar.xz --share new.tar.xz train.py",
        "compare -o soft.json run.fp4audit run.fp4audit",
        "bench --shapes-only --save run.fp4audit run.fp4audit",
        "bench --shapes-only -o job.json job.json",
    ],
)
def test_output_overwrites_nothing(arguments):
    before = contents()

    result = fp4audit(*arguments.split())

    assert (result.code, contents()) == (2, before)
    assert "overwrite" in result.stderr


def test_the_api_does_not_overwrite_the_script():
    with pytest.raises(api.InputError, match="overwrite the input"):
        api.check("train.py", save="train.py")


@pytest.mark.parametrize("name", ["report.json", "report.txt", "report.html"])
def test_report_may_replace_an_earlier_one_beside_its_inputs(name):
    write(
        Path(),
        "logs/job.log",
        "[INFO | DotProductAttention]: Running with FusedAttention backend\n",
    )

    codes = [fp4audit("report", "-o", f"logs/{name}", "logs").code for _ in range(2)]

    assert codes == [3, 3]


@pytest.mark.parametrize(
    ("job", "env"),
    [
        (["train.py"], {"NSYS_PROFILING_SESSION_ID": "1"}),
        (["absent.py"], {}),
        (["--config", "absent.toml", "train.py"], {}),
        (["--steps", "0", "train.py"], {}),
    ],
)
def test_failed_check_leaves_nothing_stale(job, env):
    stale = write(Path(), "report.xml", "an earlier pass")

    fp4audit(*CHECK, "--save", "run.fp4audit", "-o", stale, *job, env=env)

    assert not Path("run.fp4audit").exists()
    assert not stale.exists() or "earlier" not in stale.read_text()


@pytest.mark.parametrize("save", ["audits/run.fp4audit", "audits/"])
def test_killed_check_leaves_nothing_stale(save):
    command = [*FP4AUDIT, *CHECK, "--save", save, "-o", "audits/r.md", "--", "sh", "-c"]
    subprocess.run([*command, "true"], capture_output=True)
    assert len(list(Path("audits").iterdir())) == 3

    with subprocess.Popen([*command, "echo up; sleep 2"], stderr=subprocess.PIPE) as check:
        next(line for line in check.stderr if line == b"up\n")
        check.kill()

    assert list(Path("audits").iterdir()) == []


@pytest.mark.parametrize(
    "arguments",
    ["report -o {}.html run.fp4audit", "check --save {} train.py", "check {}.py", "report {}"],
)
def test_name_that_is_too_long(arguments):
    result = fp4audit(*arguments.format("a" * 300).split())

    assert result.code == 2
    assert "Traceback" not in result.stderr


def test_longest_possible_name_for_an_audit():
    name = f"{'a' * 246}.fp4audit"

    result = fp4audit(*CHECK, "--save", name, "--", "true")

    assert "Traceback" not in result.stderr
    assert result.code == 2 or Path(name).exists()


def run(*arguments, **streams):
    return subprocess.run([*FP4AUDIT, *arguments], **{"stderr": subprocess.PIPE} | streams)


@needs_full_disk
@pytest.mark.parametrize("arguments", ["report run.fp4audit", "rules", "--help"])
def test_full_disk_under_standard_output(arguments):
    with Path("/dev/full").open("w") as full:
        done = run(*arguments.split(), stdout=full)

    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert b"standard output cannot be written" in done.stderr


@needs_full_disk
def test_full_disk_under_one_report_costs_no_other():
    Path("full.json").symlink_to("/dev/full")

    result = fp4audit("report", "-o", "full.json", "-o", "other.md", "run.fp4audit")

    assert (result.code, "PASS" in result.stdout, Path("other.md").exists()) == (2, True, True)


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("stream", [1, 2])
def test_run_is_saved_and_judged_without_a_stream(stream, is_closed):
    reader, writer = os.pipe()
    os.close(reader)
    lose = (lambda: os.close(stream)) if is_closed else (lambda: os.dup2(writer, stream))

    done = run(*CHECK, "--save", "new.fp4audit", "--", "echo", "training", preexec_fn=lose)
    os.close(writer)

    assert (done.returncode, Path("new.fp4audit").exists()) == (3, True)
    assert b"Traceback" not in done.stderr
