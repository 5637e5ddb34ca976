"""A slip in starting a job is told at once, and a job's end is blamed on its true cause."""

import signal
import subprocess

from scripts import CHECK, training, write
from support import FP4AUDIT, fp4audit, needs_torch


def test_shell_script_without_execute_permission_is_not_run_as_python(tmp_path):
    result = fp4audit(*CHECK, write(tmp_path, "train.sh", "#!/bin/sh\necho up\n"), cwd=tmp_path)

    assert (result.code, "-- /bin/sh" in result.stderr) == (2, True)


@needs_torch
def test_mistyped_step_on_does_not_let_the_job_train_to_its_end(tmp_path):
    training(tmp_path, each_step="time.sleep(0.02)", main="train(); print('all done')", steps=999)

    result = fp4audit(*CHECK, "--step-on", "__main__:trainstep", "train.py", cwd=tmp_path)

    assert "trainstep" in result.gaps
    assert "all done" not in result.stderr.splitlines()


def test_handled_exception_is_not_given_as_the_cause_of_a_later_exit(tmp_path):
    handled = "print('ImportError: no optional_speedup')"
    script = f"{handled}\nfor n in range(100): print(n, flush=True)\nexit('--lr is required')"

    result = fp4audit(*CHECK, write(tmp_path, "train.py", script), cwd=tmp_path)

    assert "--lr is required" in result.gaps
    assert "optional_speedup" not in result.gaps


def test_check_under_nohup_outlives_the_terminal(tmp_path):
    command = ["nohup", *FP4AUDIT, *CHECK, "--", "sh", "-c", "echo up; sleep 2; echo done"]

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as check:
        next(line for line in check.stderr if line == b"up\n")
        check.send_signal(signal.SIGHUP)

        assert b"done\n" in list(check.stderr)
