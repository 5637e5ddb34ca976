"""Each test starts a real job, under the real nsys where there is one."""

import json
import re
import signal
import subprocess
import sys

import pytest
from support import FP4AUDIT, JOBS, fp4audit, needs_nsys, needs_torch

from fp4audit.audit import store
from fp4audit.capture.nsys import find_nsys
from fp4audit.capture.processes import pid_is_alive

pytestmark = needs_torch
OPTIONS = ("check", "--format", "json", "--save", "run.fp4audit")


def check(folder, *arguments, **kwargs):
    result = fp4audit(*OPTIONS, *arguments, cwd=folder, **kwargs)
    assert "fp4audit/cli" not in result.stderr, "a traceback of fp4audit's own"
    return result


def assert_nothing_left_and_steps_kept(folder, steps):
    log = (folder / "run.job.log").read_text()
    (pids,) = re.findall(r"^pids (.*)", log, re.MULTILINE)
    assert not [pid for pid in pids.split() if pid_is_alive(int(pid))]
    audit = store.load(folder / "run.fp4audit")
    assert len(audit.steps) == steps
    assert f"finished step {min(steps, 11)}" in log
    return audit


@pytest.mark.parametrize("profiler", [pytest.param("nsys", marks=needs_nsys), "torch"])
def test_no_gpu(tmp_path, profiler):
    result = check(
        tmp_path,
        "--profiler",
        profiler,
        "--expect",
        "fp8",
        JOBS / "tiny.py",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )

    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "GPU" in result.gaps
    assert "Nothing that it writes will last" in result.stderr
    assert "step 12 of 12" in result.stderr
    assert {(g["dispatched"], g["executed"]) for g in result.json["gemms"]} == {("fp32", "unknown")}
    assert_nothing_left_and_steps_kept(tmp_path, 12)


def test_no_nsys(tmp_path):
    hide_nsys = "import fp4audit.capture.nsys as n; n._USUAL_PLACES = (); import fp4audit.__main__"
    command = [sys.executable, "-c", hide_nsys, *OPTIONS, "--profiler", "nsys", JOBS / "tiny.py"]

    done = subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, capture_output=True)

    (gap,) = json.loads(done.stdout)["gaps"]
    assert done.returncode == 3
    assert "nsys was not found" in gap["message"]
    assert "--profiler torch" in gap["fix"]
    assert b"pids" not in done.stderr


@pytest.mark.parametrize("words", ["unrecognised option '--wait'", "The agent went away."])
def test_nsys_that_fails(tmp_path, words):
    broken = tmp_path / "nsys"
    broken.write_text(f'#!/bin/sh\necho "{words}"; exit 1\n')
    broken.chmod(0o755)

    result = check(tmp_path, "--nsys", broken, JOBS / "tiny.py")

    assert result.code == 3
    assert f"nsys said: {words}" in result.gaps


@needs_nsys
def test_nsys_that_fails_once_as_it_starts_is_started_again(tmp_path):
    # Its run folder is the one place in which a write lasts.
    once = 'for w; do case $w in --output=*) mkdir "${w#*=}.tried" && exit 1;; esac; done'
    flaky = tmp_path / "nsys"
    flaky.write_text(f'#!/bin/sh\n[ "$1" = profile ] && {once}\nexec {find_nsys()} "$@"\n')
    flaky.chmod(0o755)

    result = check(tmp_path, "--nsys", flaky, JOBS / "tiny.py")

    assert "profiler failed" not in result.gaps
    assert_nothing_left_and_steps_kept(tmp_path, 12)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "absent.py: no such script"),
        (["--", "absent-launcher", "x"], "no such script or command"),
        (["--nsys", "absent", JOBS / "tiny.py"], "--nsys absent: no such program"),
        (["--", "srun", "python", "train.py"], "srun ... fp4audit check"),
        (["--step-on", "train_step", JOBS / "tiny.py"], "MODULE:FUNCTION"),
        (["-o", "report.docx", JOBS / "tiny.py"], "suffix"),
        (["--steps", "0", JOBS / "tiny.py"], "--steps"),
        (["--timeout", "nan", JOBS / "tiny.py"], "--timeout nan"),
    ],
)
def test_wrong_usage_starts_nothing(tmp_path, arguments, cause):
    result = check(tmp_path, *arguments)

    assert result.code == 2
    assert cause in result.json["error"]
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mishap", "steps", "cause"),
    [
        ("crash", 5, "crashed after 5 of 12 steps: ValueError: the data ran out in shard.bin"),
        ("crash", 10, "crashed after 10 of 12 steps"),
        ("memory", 2, "ran out of memory after 2 of 12 steps"),
        ("killed", 5, "runs out of memory"),
        ("end", 2, "ended after 2 steps, before any was measured"),
    ],
)
def test_job_that_stops_early(tmp_path, mishap, steps, cause):
    result = check(tmp_path, JOBS / "tiny.py", mishap, steps)

    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert cause in result.gaps
    audit = assert_nothing_left_and_steps_kept(tmp_path, steps)
    assert mishap == "killed" or {gemm.module for gemm in audit.gemms} == {"0", "1"}


def test_short_job_is_judged_on_the_steps_that_it_has(tmp_path):
    result = check(tmp_path, JOBS / "tiny.py", "end", 6)

    assert result.json["ranks"][0]["steps"] == 3
    assert "ended" not in result.gaps
    assert "ended by itself after 6 steps" in result.json["notes"][0]


def test_hang(tmp_path):
    result = check(tmp_path, "--timeout", 25, JOBS / "tiny.py", "hang", 5)

    assert result.code == 3
    assert "timed out after 5 of 12 steps" in result.gaps
    assert "time.sleep(600)" in result.stderr
    assert assert_nothing_left_and_steps_kept(tmp_path, 5).gemms


@pytest.mark.parametrize(("mishap", "sent"), [("hang", signal.SIGINT), ("deaf", signal.SIGTERM)])
def test_interruption(tmp_path, mishap, sent):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*FP4AUDIT, *OPTIONS, JOBS / "tiny.py", mishap, "5"]
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        next(line for line in process.stderr if line == "hanging\n")
        process.send_signal(sent)
        stdout, stderr = process.communicate(timeout=120)

    assert process.returncode == 3
    assert "Interrupted after 5 of 12 steps" in json.loads(stdout)["gaps"][0]["message"]
    assert "fp4audit/cli" not in stderr
    assert_nothing_left_and_steps_kept(tmp_path, 5)


def test_script_that_swallows_the_exit_is_ended_all_the_same(tmp_path):
    check(tmp_path, JOBS / "tiny.py", "swallow", 0)

    assert_nothing_left_and_steps_kept(tmp_path, 12)


def test_probe_that_never_loads(tmp_path):
    result = check(tmp_path, "--", sys.executable, "-I", "-c", "pass")

    assert result.code == 3
    assert "probe was never loaded" in result.gaps


@needs_nsys
def test_already_under_nsys(tmp_path):
    from fp4audit.capture.nsys import find_nsys

    outer = [find_nsys(), "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", "outer"]
    command = [*outer, *FP4AUDIT, "check", "-o", "report.json", JOBS / "tiny.py"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)

    assert "under nsys" in json.loads((tmp_path / "report.json").read_text())["gaps"][0]["message"]
    assert b"pids" not in done.stderr


@pytest.mark.parametrize(("module", "is_absent"), [("absent", True), ("json.absent", False)])
def test_only_a_missing_package_points_to_the_interpreter(tmp_path, module, is_absent):
    (tmp_path / "train.py").write_text(f"import {module}\n")

    result = check(tmp_path, "train.py")

    assert ("interpreter" in result.json["gaps"][0]["fix"]) == is_absent


def test_an_error_is_found_behind_the_ranks_of_torch_and_torchrun(tmp_path):
    lines = "[rank0]:[rank0]:     assert tp > 0\\n[rank0]:[rank0]: AssertionError\\n"

    result = check(tmp_path, "--", "sh", "-c", f"printf '{lines}'; exit 1")

    assert "AssertionError at `assert tp > 0`" in result.gaps


def test_an_error_is_quoted_where_torchrun_keeps_the_ranks_output_to_itself(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nraise ValueError('no such shard')\n")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone")

    result = check(tmp_path, "--", *torchrun, "--redirects", "3", "--log-dir", "logs", "train.py")

    assert "ValueError: no such shard" in result.gaps and "ChildFailedError" not in result.gaps


def test_an_assertion_without_a_message_is_quoted(tmp_path):
    (tmp_path / "train.py").write_text("fp16 = bf16 = True\nassert not (fp16 and bf16)\n")

    result = check(tmp_path, "train.py")

    assert result.code == 3
    assert "AssertionError at `assert not (fp16 and bf16)`" in result.gaps
