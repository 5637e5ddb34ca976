"""The real command line, but for the GPU: a task's run is constructed from a real recording.

RECORDINGS names an audit of one rank for each task, the last for all further ones, or `dies`.
A task's run lasts until the file in its GATE0, GATE1, ... exists.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from fp4audit.audit import store
from fp4audit.capture import rehearsal
from fp4audit.cli import main


def as_rank(audit, rank, world_size):
    audit = replace(audit, run=replace(audit.run, world_size=world_size, constructed="replicated"))
    audit.run.command, audit.run.created = "python train.py", "2026-01-01T00:00:00+00:00"
    for table in store.TABLES:
        if (rows := getattr(audit, table)) and hasattr(rows[0], "rank"):
            setattr(audit, table, [replace(row, rank=rank) for row in rows])
    return audit


def replay(command, plan, *options):
    meeting, deadline = options[-1], time.monotonic() + 5
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    recording = os.environ["RECORDINGS"].split()[: rank + 1][-1]
    if recording == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    while meeting and len(meeting.started()) < meeting.task.count and time.monotonic() < deadline:
        time.sleep(0.1)  # as real ranks wait for each other
    size = int(os.environ.get("RANKS", size))
    audit = as_rank(store.load(Path(recording)), rank % size, size)
    audit.run.command = " ".join([audit.run.command, *command[1:]])
    audit.run.settings |= {name: os.environ[name] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")}
    while (gate := os.environ.get(f"GATE{rank}")) and not Path(gate).exists():
        time.sleep(0.1)
    store.save(audit, Path(plan.folder, "run.fp4audit"))
    Path(plan.folder, "job.log").touch()
    return [Path(plan.folder)]


if __name__ == "__main__":
    rehearsal.capture_all = replay
    main(sys.argv[1:], prog_name="fp4audit")
