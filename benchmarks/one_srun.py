"""How soon many tasks have their one verdict: tests/slurm python benchmarks/one_srun.py.

Needs no GPU: each task's audit is a replica of a real one of 80 layers. 2 and 64 tasks run under
a real Slurm. Of 1,024, one is the real command, and the others are threads that arrive at once.
The time runs from the last audit to the exit of all tasks. Each size runs three times, in turn.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fp4audit.audit import store
from fp4audit.capture.meeting import Arrival, Meeting, Task

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "jobs"))
from replayed_check import as_rank  # noqa: E402

RECORDING = ROOT / "examples" / "recordings" / "deep.fp4audit"
CHECK = [sys.executable, ROOT / "tests" / "jobs" / "replayed_check.py", "check"]
CHECK += ["--save", "audits/", "--", "true"]
ENVIRONMENT = os.environ | {"RECORDINGS": str(RECORDING)}
ROUNDS, SIMULATED, MOST_SECONDS = 3, 1024, 15


def under_slurm(tasks: int, folder: Path) -> tuple[float, str]:
    """Seconds from the last audit to the end, and the report."""
    srun = ["srun", "--nodes=2", f"--ntasks={tasks}", "--kill-on-bad-exit=1", "--wait=60"]
    done = subprocess.run(
        [*srun, *CHECK], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=True
    )
    last = max(path.stat().st_mtime for path in folder.glob("audits/*.fp4audit"))
    return time.time() - last, done.stdout


def simulated(replicas: list[Path], folder: Path) -> tuple[float, str]:
    def take_part(meeting: Meeting, audit: Path) -> int | None:
        meeting.arrive(Arrival(str(audit), [meeting.task.number], SIMULATED))
        exit_code = meeting.verdict()
        meeting.wait_for_close()
        return exit_code

    task = {"SLURM_PROCID": "0", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}
    task |= dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), str(SIMULATED))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(CHECK, cwd=folder, env=ENVIRONMENT | task, **pipes) as judge:
        next(line for line in judge.stderr if "waiting for" in line)
        tasks = (Task(number, SIMULATED, "1.0.0.0") for number in range(1, SIMULATED))
        meetings = [Meeting(folder / "audits", "", each, 1800) for each in tasks]
        began = time.time()
        with ThreadPoolExecutor(SIMULATED) as threads:
            codes = threads.map(take_part, meetings, replicas)
            report = judge.communicate()[0]
    if {judge.returncode, *codes} != {0}:
        sys.exit("the tasks did not all pass")
    return time.time() - began, report


def main() -> None:
    # Real tasks share no interpreter. A thread that waits for its lock wakes once in this interval,
    # which by default has a thousand of them take more of the CPU than the judge does.
    sys.setswitchinterval(1)
    results: dict[int, list[tuple[float, str]]] = {2: [], 64: [], SIMULATED: []}
    with tempfile.TemporaryDirectory() as scratch:
        source = store.load(RECORDING)
        replicas = [Path(scratch, f"{rank}.fp4audit") for rank in range(1, SIMULATED)]
        for rank, path in enumerate(replicas, start=1):
            store.save(as_rank(source, rank, SIMULATED), path)
        for _ in range(ROUNDS):
            for tasks, runs in results.items():
                folder = Path(tempfile.mkdtemp(dir=scratch))
                is_real = tasks < SIMULATED
                runs.append(under_slurm(tasks, folder) if is_real else simulated(replicas, folder))
    seconds = {tasks: statistics.median(s for s, _ in runs) for tasks, runs in results.items()}
    lines = {tasks: len(runs[-1][1].splitlines()) for tasks, runs in results.items()}
    for tasks in results:
        print(f"{tasks} tasks: {seconds[tasks]:.1f} s, {lines[tasks]} lines")
    sys.exit(max(seconds.values()) > MOST_SECONDS or max(lines.values()) > lines[2])


if __name__ == "__main__":
    main()
