"""What the protection costs: python benchmarks/protection.py [--runs N] [SCRIPT [ARG]...].

Checks the script with and without --keep-writes, in turn. It needs a GPU to itself.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import forth_and_back

CLEAN = Path(__file__).resolve().parents[1] / "examples" / "clean.py"
MOST_SLOWDOWN, MOST_DELAY_S = 0.01, 2
OPTIONS = {"unprotected": ["--keep-writes"], "protected": []}


def run(options: list[str], job: list[str]) -> tuple[float, float]:
    """A measured step in milliseconds, and the whole check in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        check = [sys.executable, "-m", "fp4audit", "check", "--format", "json", "--save", folder]
        started = time.perf_counter()
        done = subprocess.run([*check, *options, *job], capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{done.stderr}\n{done.stdout}\nthe check did not pass")
    return json.loads(done.stdout)["ranks"][0]["step_us"] / 1e3, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each kind")
    parser.add_argument("job", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    job = arguments.job or [str(CLEAN), "current"]
    run([], job)  # fills the caches
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in OPTIONS}
    for number in range(arguments.runs):
        # Forth and back, so that neither always follows the other.
        for name in forth_and_back(runs, number):
            runs[name].append(figures := run(OPTIONS[name], job))
            print("{}: step {:.2f} ms, check {:.1f} s".format(name, *figures), flush=True)
    (bare_ms, bare_s), (step_ms, check_s) = (
        map(statistics.median, zip(*own, strict=True)) for own in runs.values()
    )
    slowdown, delay = step_ms / bare_ms - 1, check_s - bare_s
    print(f"median step: {bare_ms:.2f} ms unprotected, {step_ms:.2f} protected ({slowdown:+.2%})")
    print(f"median check: {bare_s:.1f} s unprotected, {check_s:.1f} protected ({delay:+.1f} s)")
    sys.exit(slowdown > MOST_SLOWDOWN or delay > MOST_DELAY_S)


if __name__ == "__main__":
    main()
