"""No output overwrites an input, none outlives its run, and no broken stream loses one."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest
from scripts import CHECK, write
from support import FP4AUDIT, ROOT, RUNS, fp4audit, real

import fp4audit as api
from fp4audit.capture.destinations import is_report
from fp4audit.capture.earlier import EARLIER
from fp4audit.render.formats import REPORT

needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "job.json", "last.ckpt", "notes.md", "fp4audit.toml"):
        write(tmp_path, name, "# mine\n")
    write(tmp_path, "traces/rank0.json", "# mine\n")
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
        "report -o job.json run.fp4audit",
        "report -o notes.md absent.fp4audit",
        "bench --shapes-only --save job.json run.fp4audit",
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
    stale = write(Path(), "report.xml", api.report("run.fp4audit").render("junit"))
    passed, audit = stale.read_text(), Path("run.fp4audit").read_bytes()

    result = fp4audit(*CHECK, "--save", "run.fp4audit", "-o", stale, *job, env=env)

    assert not Path("run.fp4audit").exists()
    assert not stale.exists() or stale.read_text() != passed
    (earlier,) = Path(EARLIER).glob("*/run.fp4audit")
    assert earlier.read_bytes() == audit
    assert str(earlier.parent) in result.stderr


@pytest.mark.parametrize("save", ["audits/run.fp4audit", "audits/"])
def test_killed_check_leaves_nothing_stale(save):
    command = [*FP4AUDIT, *CHECK, "--save", save, "-o", "audits/r.md", "--", "sh", "-c"]
    subprocess.run([*command, "true"], capture_output=True)
    assert len(list(Path("audits").iterdir())) == 3

    with subprocess.Popen([*command, "echo up; sleep 2"], stderr=subprocess.PIPE) as check:
        next(line for line in check.stderr if line == b"up\n")
        check.kill()

    assert list(Path("audits").iterdir()) == [Path("audits", EARLIER)]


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


@pytest.mark.parametrize("name", ["clean_current", "outside_autocast"])
def test_every_format_of_a_report_is_known_as_our_own(name):
    result = api.report(real(name))

    assert [f for f in REPORT if not is_report(write(Path(), f, result.render(f)))] == []


@pytest.mark.parametrize("command", ["compare run.fp4audit", "bench --shapes-only"])
def test_other_commands_replace_their_own_outputs(command):
    line = f"{command} run.fp4audit -o r.txt -o r.json -o r.html".split()

    assert [fp4audit(*line).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        "report --share run.tar.xz run.fp4audit",
        "report --share run.tar.xz --save run.fp4audit absent",
        "report --save run.fp4audit --config absent.toml run.tar.xz",
        "doctor --share run.tar.xz --config job.json --python absent",
        "check --share run.tar.xz absent.py",
    ],
)
def test_refused_command_keeps_earlier_audits_and_archives(arguments):
    shutil.copyfile(RUNS / "moe.tar.xz", "run.tar.xz")
    before = contents()

    assert (fp4audit(*arguments.split()).code, contents()) == (2, before)


@pytest.mark.parametrize(
    "arguments",
    [
        "report -o new.html run.fp4audit",
        f"report --save run.fp4audit {real('moe')}",
        "bench --shapes-only --save new.bench.json run.fp4audit",
        "init -o new.toml run.fp4audit",
    ],
)
def test_output_that_does_not_fit_leaves_no_part(arguments):
    before = contents()

    def cap_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    done = run(*arguments.split(), stdout=subprocess.PIPE, preexec_fn=cap_files)

    assert (done.returncode, contents()) == (2, before)


def test_replaced_audit_keeps_its_link_and_permissions():
    Path("run.fp4audit").chmod(0o640)

    fp4audit("report", "--save", "soft.json", real("moe"))

    assert api.report("run.fp4audit").gemms() == api.report(real("moe")).gemms()
    assert stat.S_IMODE(Path("run.fp4audit").stat().st_mode) == 0o640


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_cancelled_report_leaves_no_unpacked_trace(tmp_path, ending):
    (scratch := tmp_path / "tmp").mkdir()
    command = [*FP4AUDIT, "report", ROOT / "tests/data/traces/te_fp8_long.sqlite.xz"]

    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as report:
        while report.poll() is None and not list(scratch.glob("*/*")):
            time.sleep(0.01)
        report.send_signal(ending)

    assert (report.returncode, list(scratch.iterdir())) == (3, [])


def test_init_writes_no_map_that_would_not_be_read():
    Path("fp4audit.toml").unlink()

    result = fp4audit("init", "-o", "pyproject.toml", "run.fp4audit")

    assert (result.code, Path("pyproject.toml").exists()) == (2, False)
