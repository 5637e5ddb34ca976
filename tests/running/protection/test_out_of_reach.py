"""What the protection cannot cover is refused or skipped."""

import os
import sys
from pathlib import Path

import pytest
from guarded import SAVE, check, check_to_its_end, old, started
from scripts import CHECK, notes
from support import fp4audit, needs_nsys

from fp4audit.data import load_rules
from fp4audit.guard.uploads import changing_command

pytestmark = pytest.mark.usefixtures("work")
# Starts a program to which seccomp seems absent, as it is under gVisor.
WITHOUT_SECCOMP = """
import os, sys
from fp4audit.guard import seccomp, syscalls
syscalls.SYSCALLS.clear()
syscalls.SYSCALLS["seccomp"] = syscalls.Syscall(syscalls.SECCOMP, syscalls.SECCOMP, 38)
seccomp.install_filter()
os.execv(sys.argv[1], sys.argv[1:])
"""


def stand_ins(*programs):
    """The variables with which a job finds these constructed programs."""
    for program in programs:
        old(f"../bin/{program}", content='#!/bin/sh\necho "RAN $*"')
        Path("../bin", program).chmod(0o755)
    return {"PATH": f"{Path('../bin').resolve()}:{os.environ['PATH']}"}


@pytest.mark.parametrize(("options", "code"), [((), 2), (("--keep-writes",), 3)])
def test_without_the_mechanism_only_keep_writes_starts_a_job(options, code):
    with started("touch ran", *options, under=[sys.executable, "-c", WITHOUT_SECCOMP]) as process:
        said = process.communicate(timeout=60)[1]

    assert process.returncode == code
    assert Path("ran").exists() == (code == 3)
    assert ("give --keep-writes" in " ".join(said.split())) == (code == 2)


def test_a_wrapper_cannot_start_processes_elsewhere():
    result = check("srun python train.py", env=stand_ins("srun"))

    assert "RAN python train.py" not in result.lines
    assert (result.code, "tried to run srun" in notes(result)) == (3, True)
    assert "srun ... fp4audit check" in result.gaps


def test_a_wrapper_downloads_but_does_not_upload():
    script = "aws s3 sync s3://b/data data; aws s3 sync out s3://b/run --delete"

    result = check_to_its_end(script, env=stand_ins("aws"))

    assert [line for line in result.lines if line.startswith("RAN")] == [
        "RAN s3 sync s3://b/data data"
    ]
    assert "tried to change a store with aws sync" in notes(result)


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("aws s3 ls s3://b", None),
        ("aws s3 cp --recursive s3://b/data .", None),
        ("aws s3 cp s3://b/data --recursive .", None),
        ("aws s3 cp s3://b/data - --quiet", None),
        ("aws s3 cp s3://b/data . --endpoint-url https://store", None),
        ("rclone copy store:data /scratch -P", None),
        ("rclone copy here there", None),
        ("aws s3 cp --recursive out s3://b/run --acl private", "cp"),
        ("aws s3 cp - s3://b/run", "cp"),
        ("aws s3 mv s3://b/last.pt .", "mv"),
        ("gsutil -m cp gs://b/last.pt gs://b/best.pt", "cp"),
        ("gcloud storage rm -r gs://b/run", "rm"),
        ("rclone rcat store:last.pt", "rcat"),
        ("rclone sync out store:run --transfers 8", "sync"),
    ],
)
def test_changes_to_a_store_are_told_from_downloads(line, command):
    assert changing_command(line.split(), load_rules("remote")) == command


def test_a_launcher_has_the_trackers_variables():
    result = check_to_its_end('echo "$WANDB_MODE ${MLFLOW_TRACKING_URI%%:*}"')

    assert "offline file" in result.lines


@needs_nsys
def test_the_job_keeps_its_umask_under_nsys():
    script = "umask; touch new; stat -c %a new"
    earlier = os.umask(0o077)
    try:
        result = fp4audit(*CHECK, *SAVE, "--profiler", "nsys", "--", "sh", "-c", script)
    finally:
        os.umask(earlier)

    assert {"0077", "600"} <= set(result.stderr.splitlines())
