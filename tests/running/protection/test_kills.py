"""Nothing lasts however a check ends."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from guarded import TRAINS_ALONE, eventually, old, started, state
from support import needs_nsys

from fp4audit.capture.processes import is_alive

pytestmark = pytest.mark.usefixtures("work")
JOB = """
    trap 'echo at exit >out/last.pt' EXIT
    mkdir run.lock; echo 0 >run.lock/owner; echo 0 >out/state.db
    {phase}
    rm out/first.pt
    for step in $(seq 9999); do
        echo $step >out/last.pt; echo $step >out/step-$step.pt; echo $step >>out/state.db
        echo step $step; sleep 0.05
    done
"""


def kill(processes):
    """All at once, so that none reacts."""
    for each in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(each)


VICTIMS = {
    "fp4audit": lambda check: [check],
    "tree": lambda check: [check, *check.children(recursive=True)],
    "supervisor": lambda check: check.children(),
    "both": lambda check: [check, *check.children()],
}


@pytest.mark.parametrize(
    ("victims", "options"),
    [
        *((name, ()) for name in VICTIMS),
        ("tree", ("--rehearse", "0/8")),
        pytest.param("fp4audit", ("--profiler", "nsys"), marks=needs_nsys),
    ],
)
def test_sigkill_in_mid_run(victims, options):
    old("out/last.pt", "out/first.pt")
    before = state()

    with started(JOB.format(phase=""), *options) as check:
        check.until("step 3")
        processes = VICTIMS["tree"](psutil.Process(check.pid))
        kill(VICTIMS[victims](processes[0]))
        check.wait(60)

    assert eventually(lambda: state() == before and not list(Path("../tmp").glob("fp4audit*")))
    assert eventually(lambda: not any(map(is_alive, processes)))
    assert check.returncode == (3 if victims == "supervisor" else -signal.SIGKILL)


def test_a_job_that_trains_leaves_nothing_though_no_process_survives(tmp_path):
    """As when its container is killed."""
    old("out/last.pt", "out/first.pt")
    before = {name: contents for name, (_, _, contents) in state().items()}

    with started(JOB.format(phase=TRAINS_ALONE)) as check:
        check.until("step 3")
        everyone = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TMPDIR") == str(tmp_path / "tmp")
        ]
        kill([process for process in everyone if process.pid != os.getpid()])

    assert list(Path("../tmp").glob("fp4audit-guard*")), "something cleaned up"
    assert {name: contents for name, (_, _, contents) in state().items()} == before


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_other_signals(sent):
    old("out/last.pt", "out/first.pt")
    before = state()

    with started(JOB.format(phase="")) as check:
        check.until("step 3")
        check.send_signal(sent)
        check.communicate(timeout=60)

    assert check.returncode == 3
    assert state() == before


def test_a_check_under_nohup_outlives_the_terminal():
    with started("echo training; sleep 1", under=["nohup"]) as check:
        check.until("training")
        check.send_signal(signal.SIGHUP)

        assert "DONE" in check.communicate(timeout=60)[1].splitlines()
