"""What `watch` costs a job. Needs a GPU to itself.

    watch.py steps SCRIPT [ARG]...    a step between looks
    watch.py whole COMMAND...         a whole run, with the defaults

For the first, a bare and a watched job take turns of a few steps, which evens out a drifting host.
The script must last 800 steps, as `examples/small_gemms.py current 800` does.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import Job

TURNS, STEPS_IN_A_TURN, FIRST_LOOKS = 60, 10, 15
RUNS, MOST_SLOWDOWN = 3, 0.01


def watch(scratch: Path, *options: str) -> list[str]:
    folder = tempfile.mkdtemp(dir=scratch)
    return [sys.executable, "-m", "fp4audit", "watch", "--save", folder, *options, "--"]


def of_steps(script: list[str], scratch: Path) -> list[float]:
    script = [str(Path(script[0]).resolve()), *script[1:]]
    befores = {"bare": [], "watched": watch(scratch)}
    jobs = [Job(before, script, scratch / f"{n}.log", scratch) for n, before in befores.items()]
    try:
        if not all(job.arrives(time.monotonic() + 300) and job.run(FIRST_LOOKS) for job in jobs):
            sys.exit("".join(log.read_text() for log in scratch.glob("*.log")))
        ratios = []
        for turn in range(TURNS):
            order = jobs[:: -1 if turn % 2 else 1]
            ms = {job: statistics.median(job.run(STEPS_IN_A_TURN)) for job in order}
            ratios.append(ms[jobs[1]] / ms[jobs[0]])
        print(f"the last bare step took {ms[jobs[0]]:.2f} ms")
        return ratios
    finally:
        for job in jobs:
            job.process.kill()


def of_whole_runs(command: list[str], scratch: Path) -> list[float]:
    def seconds(before: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run([*before, *command], check=True, capture_output=True)
        return time.perf_counter() - began

    ratios = []
    for run in range(RUNS):
        order = (False, True)[:: -1 if run % 2 else 1]
        took = {is_watched: seconds(watch(scratch) if is_watched else []) for is_watched in order}
        print(f"{took[False]:.1f} s bare, {took[True]:.1f} s watched", flush=True)
        ratios.append(took[True] / took[False])
    return ratios


def main() -> None:
    measure = {"steps": of_steps, "whole": of_whole_runs}[sys.argv[1]]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        ratios = measure(sys.argv[2:], Path(scratch))
    low, median, high = (each - 1 for each in statistics.quantiles(ratios, method="inclusive"))
    print(f"watched over bare: {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})")
    sys.exit(median > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
