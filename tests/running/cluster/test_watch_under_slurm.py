"""`srun fp4audit watch`, with a task for each rank, under a real Slurm."""

import subprocess

from scripts import write
from support import JOBS, needs_torch
from watching import WATCH, course, marks, report

RANK = """\
export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS
exec {python} {job} 55 resumes killed=25 high=35
"""


@needs_torch
def test_tasks_that_are_killed_and_started_again_have_one_series(tmp_path, slurm):
    def srun():
        parts = {"python": WATCH[0], "job": JOBS / "campaign.py"}
        write(tmp_path, "rank.sh", RANK.format(**parts))
        options = ["--every", "10", "--", "sh", "rank.sh"]
        command = ["srun", "--nodes=2", "--kill-on-bad-exit=1", *WATCH, *options]
        pipes = {"capture_output": True, "text": True, "timeout": 280}
        return subprocess.run(command, cwd=tmp_path, env=slurm, **pipes)

    killed, resumed = srun(), srun()
    result = report(tmp_path)

    assert (killed.returncode, resumed.returncode, result.json["gaps"]) == (137, 0, [])
    assert course(result) == [("precision-fallback", ["layers.1"], 32, 41, None)]
    assert (result.findings("precision-fallback")[0]["ranks"], marks(result, "restart")) == (
        [0, 1],
        [21],
    )
    # Slurm may end the watcher with its task, before that has judged the last looks.
    assert resumed.stderr.count("error[precision-fallback]") <= 1
