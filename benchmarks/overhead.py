"""What `check` costs a step: python benchmarks/overhead.py DIR. Needs a GPU to itself.

Runs two jobs bare and under `check`, in turn. Of the GPU-bound one it takes the traced steps. Of
the host-bound one it takes the untraced steps, and compares two audits from each turn, which must
never give `slower`. The audits stay in DIR.
"""

import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any, NamedTuple

from fp4audit.probe.events import Plan

RUNS = 5
MOST_DELAY_S = 8
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FP4AUDIT = [sys.executable, "-m", "fp4audit"]
TRACED_END = Plan.warmup + Plan.steps


class Job(NamedTuple):
    """Its script prints a line that starts "step " once the GPU has finished each step."""

    script: str
    arguments: list[str]
    key: str  # of the step in `check`'s JSON
    steps: slice  # the same steps in a bare run, counted from 0
    most_slowdown: float
    turn: tuple[str, ...]


GPU_BOUND = Job(
    "clean.py", ["current"], "step_us", slice(Plan.warmup, TRACED_END), 0.015, ("bare", "check")
)
HOST_BOUND = Job(
    "small_gemms.py",
    ["current", "200"],
    "untraced_step_us",
    slice(TRACED_END, None),
    0.02,
    ("check", "bare", "again"),
)


def run_bare(job: Job) -> float:
    """The median step, in microseconds."""
    command = [sys.executable, "-u", EXAMPLES / job.script, *job.arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        ends = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
    return 1e6 * statistics.median([end - start for start, end in pairwise([0, *ends])][job.steps])


def fp4audit(command: str, *arguments: Any) -> dict[str, Any]:
    line = [*FP4AUDIT, command, "--format", "json", *arguments]
    return json.loads(subprocess.run(line, capture_output=True).stdout)


def audit_of(folder: Path, job: Job, kind: str, number: int) -> Path:
    return folder / f"{Path(job.script).stem}-{kind}-{number}.fp4audit"


def measure(folder: Path, job: Job) -> tuple[float, float]:
    """What `check` adds to a step, as a share of it, and to the whole run, in seconds."""
    runs: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for number in range(RUNS):
        # Forth and back, so that none always follows another.
        for kind in job.turn[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            if is_bare := kind == "bare":
                step_us = run_bare(job)
            else:
                saving = ("--save", audit_of(folder, job, kind, number))
                report = fp4audit("check", *saving, EXAMPLES / job.script, *job.arguments)
                step_us = report["ranks"][0][job.key]
            runs[is_bare].append((step_us, seconds := time.perf_counter() - started))
            print(f"{job.script} {kind}: {step_us / 1e3:.2f} ms, run {seconds:.1f} s", flush=True)
    (bare_us, bare_s), (step_us, seconds) = (
        map(statistics.median, zip(*own, strict=True)) for own in runs.values()
    )
    slowdown, delay = step_us / bare_us - 1, seconds - bare_s
    print(
        f"{job.script}, medians: {bare_us / 1e3:.2f} ms bare, {step_us / 1e3:.2f} checked "
        f"({slowdown:+.1%}); the run takes {delay:+.1f} s"
    )
    return slowdown, delay


def false_alarms(folder: Path) -> int:
    alarms = 0
    for number in range(RUNS):
        audits = (audit_of(folder, HOST_BOUND, kind, number) for kind in ("check", "again"))
        for pair in permutations(audits):
            result = fp4audit("compare", *pair)
            alarms += any(finding["rule"] == "slower" for finding in result["findings"])
            print(f"pair {number}: {result['speedup']:.3f}x ±{result['speedup_spread']:.1%}")
    print(f"{alarms} of {2 * RUNS} comparisons gave `slower`")
    return alarms


def main() -> None:
    folder = Path(sys.argv[1])
    run_bare(GPU_BOUND)  # fills the caches
    (traced, delay), (untraced, _) = measure(folder, GPU_BOUND), measure(folder, HOST_BOUND)
    is_slow = traced > GPU_BOUND.most_slowdown or untraced > HOST_BOUND.most_slowdown
    sys.exit(bool(false_alarms(folder)) or is_slow or delay > MOST_DELAY_S)


if __name__ == "__main__":
    main()
