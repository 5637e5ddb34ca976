"""What `watch` costs a job. Needs a GPU to itself, with room for two such jobs.

    watch.py steps SCRIPT [ARG]...   a step between looks; the script must last 400 steps
    watch.py whole SCRIPT [ARG]...   a whole run under torchrun, which must end by itself and pass
    watch.py start SCRIPT [ARG]...   the time to its second step, one job after the other

Runs one after the other differ by more than the target, so a bare and a watched job take turns.
`--pairs N`, before the mode, says how many of each. Run a job that compiles once beforehand, or
the first to need a kernel pays for both. The figures in the manual are those of:

    python benchmarks/watch.py steps examples/small_gemms.py current 400
    LAUNCH="python benchmarks/watch.py whole" SIZE=wide examples/stock/megatron.sh \\
        --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max \\
        --train-iters 800
    python benchmarks/watch.py start tests/jobs/campaign.py 15
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import psutil
from turns import (
    PATIENCE_S,
    SETTLING_STEPS,
    Job,
    forth_and_back,
    logs_in,
    median_excess,
    ratios_in_turns,
    side_by_side,
)

MOST_SLOWDOWN = 0.01
# Two host-bound processes differ for as long as they live, so it takes many pairs.
PAIRS = {"steps": 8, "whole": 3, "start": 15}
SHORT_TURNS, SHORT_TURN, FIRST_LOOKS = 50, 5, 15
LONG_TURN = 25
FP4AUDIT = [sys.executable, "-m", "fp4audit"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def watch(folder: Path) -> list[str]:
    return [*FP4AUDIT, "watch", "--save", str(folder), "--"]


def require_pass(folder: Path) -> None:
    """A watch that saw nothing would be cheap."""
    subprocess.run([*FP4AUDIT, "report", folder], check=True, stdout=sys.stderr)


def of_steps(script: list[str], scratch: Path, pairs: int) -> list[float]:
    folders = [scratch / f"watch-{pair}" for pair in range(pairs)]
    befores = [before for folder in folders for before in ([], watch(folder))]
    ratios, core = [], max(os.sched_getaffinity(0))
    with side_by_side(befores, script, scratch) as jobs:
        for job in jobs:
            # Cores differ in pace, and so does the way from one to another.
            for thread in psutil.Process(job.process.pid).threads():
                os.sched_setaffinity(thread.id, {core})
            job.run(FIRST_LOOKS)
        for pair in zip(jobs[::2], jobs[1::2], strict=True):
            own = list(islice(ratios_in_turns(*pair, SHORT_TURN), SHORT_TURNS))
            if len(own) < SHORT_TURNS:
                sys.exit(logs_in(scratch))
            ratios.append(1 + median_excess("one pair", own))
        for folder in folders:
            require_pass(folder)
    return ratios


def started(before: list[str], script: list[str], log: Path) -> tuple[Job, float]:
    """The job, after its second step, and the seconds that it has taken."""
    began = time.monotonic()
    job = Job(before, script, log, log.parent)
    if not job.arrives(began + PATIENCE_S):
        sys.exit(logs_in(log.parent))
    return job, time.monotonic() - began


def launchers(folder: Path) -> dict[str, list[str]]:
    return {"bare": TORCHRUN, "watched": [*watch(folder), *TORCHRUN]}


def of_start(script: list[str], scratch: Path, pair: int) -> float:
    """The seconds that it adds. Starting side by side, as in `of_whole_run`, hides some."""
    seconds = {}
    for kind, before in forth_and_back(launchers(scratch / f"watch-{pair}").items(), pair):
        job, seconds[kind] = started(before, script, scratch / f"{kind}-{pair}.log")
        job.process.terminate()
        job.process.wait()
    return seconds["watched"] - seconds["bare"]


def of_whole_run(script: list[str], scratch: Path, pair: int) -> float:
    """Both start at once. Each is then charged with its own turns, and with its exit."""

    def start(kind: str) -> tuple[Job, list[float]]:
        job, seconds = started(befores[kind], script, scratch / f"{kind}-{pair}.log")
        return job, [seconds]

    befores = launchers(folder := scratch / f"watch-{pair}")
    with ThreadPoolExecutor() as pool:
        runs = dict(zip(befores, pool.map(start, befores), strict=True))
    for turn in count(pair):
        running = [run for run in runs.values() if run[0].process.returncode is None]
        if not running:
            break
        for job, seconds in forth_and_back(running, turn):
            began = time.monotonic()
            if not job.run(LONG_TURN - SETTLING_STEPS) and job.process.wait():
                sys.exit(logs_in(scratch))
            seconds.append(time.monotonic() - began)
    for kind, (_, seconds) in runs.items():
        turns = " ".join(f"{each:.2f}" for each in seconds)
        print(f"{kind}: {sum(seconds):.2f} s; its start and turns took {turns}", flush=True)
    require_pass(folder)
    return sum(runs["watched"][1]) / sum(runs["bare"][1])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--pairs", type=int)
    parser.add_argument("mode", choices=PAIRS)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    script = [str(given.script.resolve()), *given.arguments]
    pairs = given.pairs or PAIRS[given.mode]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if given.mode == "start":
            added = [of_start(script, Path(scratch), pair) for pair in range(pairs)]
            print(f"added, median of {pairs}: {statistics.median(added):.2f} s")
            print(*(f"{each:.2f}" for each in sorted(added)))
            return
        if given.mode == "steps":
            ratios = of_steps(script, Path(scratch), pairs)
        else:
            ratios = [of_whole_run(script, Path(scratch), pair) for pair in range(pairs)]
    sys.exit(median_excess("watched over bare", ratios) > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
