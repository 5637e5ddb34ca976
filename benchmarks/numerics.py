"""What the look at the numbers adds to `check`: python benchmarks/numerics.py.

Checks an eager and a graphed job with and without it, in turn, three times each. Needs a GPU to
itself. The peak is read from the allocator as the job ends, since the audit's own leaves the
inspected step out.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import forth_and_back

RUNS = 3
MOST_SECONDS, MOST_MEMORY, MOST_SLOWDOWN = 5, 0.05, 0.01
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
WRAPPER = """
import os, runpy, sys, torch
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print(f"true peak {torch.cuda.max_memory_allocated()}", flush=True)
"""


def run(flag: str, job: list[str]) -> tuple[float, int, float]:
    """The seconds, the peak in bytes, and the untraced step in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        # The reference timings have a peak of their own, and take as long either way.
        options = [flag, "--no-reference", "--format", "json", "--save", folder]
        command = [sys.executable, "-m", "fp4audit", "check", *options]
        started = time.perf_counter()
        done = subprocess.run(
            [*command, "--", sys.executable, "-c", WRAPPER, *job], capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    report = json.loads(done.stdout)
    if "error" in report or report["numbers_judged"] != (1 if flag == "--numerics" else None):
        sys.exit(f"{done.stderr}\n{done.stdout}\nthe check did not judge what it should")
    peak = int(re.findall(r"true peak (\d+)", done.stderr)[-1])
    return seconds, peak, report["ranks"][0]["untraced_step_us"]


def measure(script: str, *arguments: str) -> tuple[float, float, float]:
    """What it adds: seconds, and shares of the peak and of an untraced step."""
    runs: dict[str, list[tuple[float, int, float]]] = {"--no-numerics": [], "--numerics": []}
    for number in range(RUNS):
        for flag in forth_and_back(runs, number):
            runs[flag].append(figures := run(flag, [str(EXAMPLES / script), *arguments]))
            print(script, flag, "{:.1f} s, {:,} bytes, {:.1f} us".format(*figures), flush=True)
    without, with_it = (
        list(map(statistics.median, zip(*own, strict=True))) for own in runs.values()
    )
    added = with_it[0] - without[0], with_it[1] / without[1] - 1, with_it[2] / without[2] - 1
    print(script, "medians: {:+.1f} s, {:+.2%} at the peak, {:+.2%} a step".format(*added))
    return added


def main() -> None:
    seconds, memory, _ = measure("clean.py", "current")
    print(f"added to a check: {seconds:+.1f} s (target {MOST_SECONDS} s)")
    print(f"added to the peak: {memory:+.2%} (target {MOST_MEMORY:.0%})", flush=True)
    _, _, slowdown = measure("whole_step_graph.py")
    print(f"added to a graphed step: {slowdown:+.2%} (target {MOST_SLOWDOWN:.0%})")
    sys.exit(seconds > MOST_SECONDS or memory > MOST_MEMORY or slowdown > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
