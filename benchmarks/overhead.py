"""What `check` costs: python benchmarks/overhead.py [SCRIPT [ARG]...]. Needs a GPU to itself.

Runs the script bare and under `check`, in turn, five times each. It must print a line that
starts "step " once the GPU has finished each step, and end after 12 steps.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from fp4audit.probe.events import Plan

RUNS = 5
MOST_SLOWDOWN, MOST_DELAY_S = 0.03, 8


def run_bare(job: list[str]) -> tuple[float, float]:
    """The median of the steps that `check` would measure, and the whole run, in seconds."""
    started = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-u", *job], **pipes) as process:
        ends = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
    wall = time.perf_counter() - started
    measured = ends[Plan.warmup - 1 : Plan.warmup + Plan.steps]
    return statistics.median(end - start for start, end in pairwise(measured)), wall


def run_checked(job: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        check = [sys.executable, "-m", "fp4audit", "check", "--format", "json", "--save", folder]
        started = time.perf_counter()
        done = subprocess.run([*check, *job], capture_output=True, check=True)
        wall = time.perf_counter() - started
    return json.loads(done.stdout)["ranks"][0]["step_us"] / 1e6, wall


def main() -> None:
    job = sys.argv[1:] or [str(Path(__file__).parents[1] / "examples" / "clean.py"), "current"]
    runs: dict[str, list[tuple[float, float]]] = {"bare": [], "check": []}
    for number in range(RUNS):
        # Forth and back, so that neither always follows the other.
        for name in list(runs)[:: -1 if number % 2 else 1]:
            step, wall = run_bare(job) if name == "bare" else run_checked(job)
            runs[name].append((step, wall))
            print(f"{name}: step {step * 1e3:.2f} ms, run {wall:.1f} s", flush=True)
    medians = {
        name: list(map(statistics.median, zip(*own, strict=True))) for name, own in runs.items()
    }
    bare_step, bare_wall = medians["bare"]
    for name, (step, wall) in medians.items():
        print(
            f"median of {name}: step {step * 1e3:.2f} ms ({step / bare_step - 1:+.1%}), "
            f"run {wall:.1f} s ({wall - bare_wall:+.1f} s)"
        )
    step, wall = medians["check"]
    sys.exit(step > bare_step * (1 + MOST_SLOWDOWN) or wall - bare_wall > MOST_DELAY_S)


if __name__ == "__main__":
    main()
