"""What `watch` costs a job. Needs a GPU to itself.

    watch.py steps SCRIPT [ARG]...         a step between looks
    watch.py whole [--runs N] COMMAND...   a whole run, with the defaults

For the first, a bare and a watched job take turns of a few steps, which evens out a drifting host.
The script must last 800 steps, as `examples/small_gemms.py current 800` does.

For the second, the command must end by itself and pass, and it runs 2 x N times:

    SIZE=wide watch.py whole examples/stock/megatron.sh --fp8-format hybrid --train-iters 600
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from turns import forth_and_back, logs_in, median_excess, ratios_in_turns, side_by_side

TURNS, STEPS_IN_A_TURN, FIRST_LOOKS = 60, 10, 15
RUNS, MOST_SLOWDOWN = 3, 0.01
FP4AUDIT = [sys.executable, "-m", "fp4audit"]


def watch(folder: Path) -> list[str]:
    return [*FP4AUDIT, "watch", "--save", str(folder), "--"]


def of_steps(script: list[str], scratch: Path) -> list[float]:
    script = [str(Path(script[0]).resolve()), *script[1:]]
    with side_by_side([[], watch(scratch / "watch")], script, scratch) as jobs:
        for job in jobs:
            job.run(FIRST_LOOKS)
        ratios = list(islice(ratios_in_turns(*jobs, STEPS_IN_A_TURN), TURNS))
    if len(ratios) < TURNS:
        sys.exit(logs_in(scratch))
    return ratios


def of_whole_runs(command: list[str], runs: int, scratch: Path) -> list[float]:
    def seconds(before: list[str]) -> float:
        began = time.perf_counter()
        # Not into a pipe, which the watcher would hold open after the job's end.
        subprocess.run([*before, *command], check=True, stdout=sys.stderr)
        return time.perf_counter() - began

    ratios = []
    for run in range(runs):
        befores = {"bare": [], "watched": watch(folder := scratch / f"watch-{run}")}
        took = {kind: seconds(befores[kind]) for kind in forth_and_back(befores, run)}
        print(f"{took['bare']:.1f} s bare, {took['watched']:.1f} s watched", flush=True)
        ratios.append(took["watched"] / took["bare"])
        # A watch that saw nothing would be cheap.
        subprocess.run([*FP4AUDIT, "report", folder], check=True, stdout=sys.stderr)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True, prog="watch.py")
    steps, whole = map(modes.add_parser, ("steps", "whole"))
    whole.add_argument("--runs", type=int, default=RUNS)
    for mode in (steps, whole):
        mode.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if given.mode == "steps":
            ratios = of_steps(given.command, Path(scratch))
        else:
            ratios = of_whole_runs(given.command, given.runs, Path(scratch))
    sys.exit(median_excess("watched over bare", ratios) > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
