"""What `check` costs a step: python benchmarks/overhead.py DIR. Needs a GPU to itself.

A GPU-bound job runs bare and under `check`, in turn, for its traced steps and its whole run. A
host-bound job's pace drifts between runs, so its untraced steps take turns with those of a bare
twin. Its audits are also compared, which must never give `slower`. The audits stay in DIR.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any

from turns import (
    ALL_STEPS,
    EXAMPLES,
    FIRST_STEPS,
    forth_and_back,
    logs_in,
    median_excess,
    ratios_in_turns,
    side_by_side,
)

from fp4audit.probe.plan import Plan

RUNS, AUDITS, STEPS_IN_A_TURN = 3, 4, 5
MOST_TRACED, MOST_UNTRACED, MOST_DELAY_S = 0.015, 0.02, 8
FP4AUDIT = [sys.executable, "-m", "fp4audit"]
# It prints a line that starts "step " once the GPU has finished each step.
GPU_BOUND = [str(EXAMPLES / "clean.py"), "current"]
HOST_BOUND = [str(EXAMPLES / "small_gemms.py"), "current", str(ALL_STEPS)]


def fp4audit(command: str, *arguments: Any) -> dict[str, Any]:
    line = [*FP4AUDIT, command, "--format", "json", *arguments]
    return json.loads(subprocess.run(line, capture_output=True).stdout)


def bare_step_us() -> float:
    """The median of the steps that `check` would trace."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-u", *GPU_BOUND], **pipes) as process:
        ends = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
    ends = ends[Plan.warmup - 1 : Plan.warmup + Plan.steps]
    return 1e6 * statistics.median(end - start for start, end in pairwise(ends))


def traced_cost(folder: Path) -> tuple[float, float]:
    """What `check` adds to a traced step, as a share of it, and to the whole run, in seconds."""
    runs: dict[str, list[tuple[float, float]]] = {"bare": [], "checked": []}
    for number in range(RUNS):
        for kind in forth_and_back(runs, number):
            started = time.perf_counter()
            if kind == "bare":
                step_us = bare_step_us()
            else:
                report = fp4audit("check", "--save", folder / f"gpu-{number}.fp4audit", *GPU_BOUND)
                step_us = report["ranks"][0]["step_us"]
            runs[kind].append((step_us, seconds := time.perf_counter() - started))
            print(f"GPU-bound, {kind}: {step_us / 1e3:.2f} ms, run {seconds:.1f} s", flush=True)
    (bare_us, bare_s), (step_us, seconds) = (
        map(statistics.median, zip(*own, strict=True)) for own in runs.values()
    )
    slowdown, delay = step_us / bare_us - 1, seconds - bare_s
    print(
        f"GPU-bound, medians: {bare_us / 1e3:.2f} ms bare, {step_us / 1e3:.2f} checked "
        f"({slowdown:+.1%}); the run takes {delay:+.1f} s"
    )
    return slowdown, delay


def untraced_cost(scratch: Path) -> float:
    """What `check` adds to an untraced step, as a share of it."""
    checks = [[*FP4AUDIT, "check", "--save", f"{n}.fp4audit", "--"] for n in range(RUNS)]
    ratios: list[float] = []
    with side_by_side([[], *checks], HOST_BOUND, scratch) as (bare, *others):
        bare.run(STEPS_IN_A_TURN)
        for checked in others:
            checked.run(Plan("", "").total_steps - FIRST_STEPS)
            # The further steps, until `check` ends its job.
            ratios += ratios_in_turns(bare, checked, STEPS_IN_A_TURN)
            if bare.process.poll() is None:
                checked.process.wait()
    if len(ratios) < RUNS:
        sys.exit(logs_in(scratch))
    return median_excess("host-bound", ratios)


def false_alarms(folder: Path) -> int:
    audits = [folder / f"host-{number}.fp4audit" for number in range(AUDITS)]
    for audit in audits:
        step_us = fp4audit("check", "--save", audit, *HOST_BOUND)["ranks"][0]["untraced_step_us"]
        print(f"host-bound, checked: {step_us / 1e3:.2f} ms", flush=True)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda pair: fp4audit("compare", *pair), permutations(audits, 2)))
    for result in results:
        print(f"{result['speedup']:.3f}x ±{result['speedup_spread']:.1%}")
    alarms = sum(any(x["rule"] == "slower" for x in result["findings"]) for result in results)
    print(f"{alarms} of {len(results)} comparisons gave `slower`")
    return alarms


def main() -> None:
    folder = Path(sys.argv[1])
    bare_step_us()  # fills the caches
    (traced, delay), alarms = traced_cost(folder), false_alarms(folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        untraced = untraced_cost(Path(scratch))
    sys.exit(alarms > 0 or traced > MOST_TRACED or untraced > MOST_UNTRACED or delay > MOST_DELAY_S)


if __name__ == "__main__":
    main()
