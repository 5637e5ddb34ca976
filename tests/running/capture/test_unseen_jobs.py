"""A job that fails out of sight, cannot be observed, or loses its profiler is told as such."""

import sys

import pytest
from scripts import PYTHON, check_shell, gaps_beside_the_gpu, torchrun, training, write
from support import JOBS, fp4audit, needs_nsys, needs_torch

import fp4audit as api
from fp4audit.audit import store
from fp4audit.capture import job

pytestmark = needs_torch
SOON = ("--timeout", 120)  # which makes its patience ten seconds


@pytest.mark.parametrize(
    ("line", "mishap", "told"),
    [
        ("{train} 2>&1 | tee log", "raise ValueError('no data')", "crashed after 6 of 12 steps: V"),
        ("{train} || true", "sys.exit(7)", "failed after 6 of 12 steps: exit code 7"),
        ("{train}; echo done", "exit('loss is NaN')", "after 6 of 12 steps: loss is NaN"),
        ("{train} | cat", "os.kill(os.getpid(), 9)", "died after 6 of 12 steps"),
        ("{train} 2>log", "1 / 0", "ZeroDivisionError"),
        (
            "{train} & until [ -e up ]; do sleep 0.1; done",
            "open('up', 'w'); time.sleep(600)",
            "backg",
        ),
    ],
)
def test_failure_behind_a_wrapper_is_missing_evidence(tmp_path, line, mishap, told):
    training(tmp_path, each_step=f"if step == 6: {mishap}")

    assert told in check_shell(tmp_path, line).gaps


def test_rank_that_crashes_alone_does_not_leave_the_others_waiting(tmp_path):
    meet = "Path(os.environ['RANK']).touch()\nwhile len(list(Path().glob('[01]'))) < 2: pass"
    crash = "assert (step, os.environ['RANK']) != (10, '1'), 'alone'; time.sleep(0.1)"
    training(tmp_path, before=meet, each_step=crash)
    line = "for rank in 0 1; do RANK=$rank WORLD_SIZE=2 {train} & done; wait"

    assert "after 10 of 12 steps: AssertionError: alone" in check_shell(tmp_path, line).gaps


def test_short_job_that_exits_well_behind_tee_has_not_crashed(tmp_path):
    training(tmp_path, main="train(); sys.exit(0)", steps=6)

    assert gaps_beside_the_gpu(check_shell(tmp_path, "{train} | tee log")) == []


AGAIN = "import os, sys; os.execv(sys.executable, [sys.executable, '-I', 'train.py'])"


@pytest.mark.parametrize(
    "line", ["PYTHONPATH=. {train}", f'{PYTHON} -c "{AGAIN}"'], ids=["reset", "isolated"]
)
def test_job_without_the_probe_is_stopped(tmp_path, line):
    training(tmp_path, each_step="time.sleep(0.05)")

    result = check_shell(tmp_path, f"{line}; echo went on", *SOON)

    assert "train.py`, so the job was stopped" in result.gaps
    assert "PYTHONPATH" in result.gaps
    assert "went on" not in result.stderr


def test_slow_start_is_not_stopped(tmp_path):
    helper = "subprocess.run([sys.executable, '-I', '-c', 'import torch, time; time.sleep(22)'])"
    training(tmp_path, before=f"model(torch.ones(1, 32)); {helper}")

    assert gaps_beside_the_gpu(check_shell(tmp_path, "{train}", *SOON)) == []


@pytest.mark.parametrize(
    ("main", "options"),
    [
        ("while True: model(torch.ones(1, 32)); time.sleep(0.01)", ()),
        ("torch.optim.SGD(model.parameters()); train()", ()),
        ("train()", ("--step-on", "__main__:absent")),
    ],
    ids=["forward-only", "idle-optimizer", "wrong-step-on"],
)
def test_job_without_steps_is_stopped(tmp_path, main, options):
    training(tmp_path, main=main, each_step="time.sleep(0.002)")

    result = check_shell(tmp_path, "{train}", *SOON, *options)

    assert "no training step was found" in result.gaps


def test_evaluation_before_training_is_not_stopped(tmp_path):
    before = "sgd = torch.optim.SGD(model.parameters())\n"
    before += "for _ in range(48): model(torch.ones(1, 32)); time.sleep(0.5)"
    training(tmp_path, before=before, each_step="sgd.step()")

    assert gaps_beside_the_gpu(check_shell(tmp_path, "{train}", *SOON)) == []


def test_record_that_cannot_be_written_stops_the_job_without_raising_into_it(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)); time.sleep(0.5)"
    training(tmp_path, each_step=f"if step > 1: {full}")

    assert "could not write its record" in check_shell(tmp_path, "{train}").gaps


@needs_nsys
def test_late_rank_is_not_killed_by_the_profiler(tmp_path):
    launch = f"{torchrun('--nproc-per-node 2')} {JOBS / 'late_rank.py'}"

    result = check_shell(tmp_path, launch, "--profiler", "nsys", "--save", "run.fp4audit")

    assert gaps_beside_the_gpu(result) == []
    assert len(store.load(tmp_path / "run.fp4audit").steps) == 2 * 12


def stand_in_for_nsys(folder, then):
    """It runs the job with `"$@"`."""
    script = write(folder, "nsys", f'#!/bin/sh\nuntil [ "$1" = /bin/sh ]; do shift; done\n{then}\n')
    script.chmod(0o755)
    return script


def test_profiler_that_dies_is_blamed_and_the_job_goes_on(tmp_path):
    nsys = stand_in_for_nsys(tmp_path, '"$@" & sleep 1; kill -SEGV $$')

    result = fp4audit("check", "--format", "json", "--nsys", nsys, training(tmp_path), cwd=tmp_path)

    assert result.gaps.startswith("The profiler failed, not the job: nsys was ended by signal 11")
    assert "step 12 of 12" in result.stderr


BUSY = "import time\nend = time.time() + 5\nwhile time.time() < end: pass"


@pytest.mark.parametrize(
    ("export", "has_hung"),
    [(f"{PYTHON} -I -c '{BUSY}'", False), ("sleep 60", True)],
    ids=["busy", "idle"],
)
def test_export_may_take_as_long_as_it_works(tmp_path, monkeypatch, export, has_hung):
    stand_in_for_nsys(tmp_path, f'"$@"; {export}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(job, "_PROFILER_IDLE_S", 2)

    result = api.check(sys.executable, "-c", "pass")

    assert ("nsys hung" in result.gaps[0].message) == has_hung
    assert ("The profiler failed" in result.gaps[0].message) == has_hung
