"""Lets jobs start side by side and then have the GPU in turns, since start-up takes the longest.

`python turns.py SCRIPT [ARG]...`, or `-m MODULE`, is the job's side: it stops after its second
optimizer step, and from then on runs as many steps as its `Job` tells it to. Jobs with
`ONE_AT_A_TIME` set take their first steps in turns too, and give up their spare memory to wait.
"""

import fcntl
import functools
import os
import runpy
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, pairwise
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FIRST_STEPS, ALL_STEPS = 2, 10**6
# The card's clock follows the work of the job before.
SETTLING_STEPS = 2
PATIENCE_S = 300


class Job:
    def __init__(self, before: list[str], script: list[str], log: Path, scratch: Path) -> None:
        """`before` is a command that starts the interpreter, such as `fp4audit check --`."""
        address = str(scratch / f"{log.stem}.socket")
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(address)
        self._server.listen()
        self._server.settimeout(0.1)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": port}
        variables = one_rank | {"MASTER_ADDR": "127.0.0.1", "TURNS": address}
        with log.open("w") as out:
            self.process = subprocess.Popen(
                [*before, sys.executable, __file__, *script],
                env=os.environ | variables,
                cwd=scratch,
                stdout=out,
                stderr=out,
            )

    def arrives(self, deadline: float) -> bool:
        while self.process.poll() is None:
            with suppress(TimeoutError):
                self._line = self._server.accept()[0].makefile("rw", buffering=1)
                return bool(self._line.readline())
            if time.monotonic() > deadline:
                break
        self.process.terminate()
        return False

    def run(self, steps: int) -> list[float]:
        """The milliseconds of each step; none if the job ended first."""
        ends = []
        with suppress(OSError):
            print(SETTLING_STEPS + steps, file=self._line, flush=True)
            ends = [float(word) * 1e3 for word in self._line.readline().split()]
        return [end - start for start, end in pairwise(ends[SETTLING_STEPS - 1 :])]


@contextmanager
def side_by_side(befores: list[list[str]], script: list[str], scratch: Path) -> Iterator[list[Job]]:
    """One job for each of these commands, all waiting for their first turn."""
    jobs = [Job(before, script, scratch / f"{n}.log", scratch) for n, before in enumerate(befores)]
    try:
        deadline = time.monotonic() + PATIENCE_S
        if not all(job.arrives(deadline) for job in jobs):
            sys.exit(logs_in(scratch))
        yield jobs
    finally:
        for job in jobs:
            job.process.terminate()
            job.process.wait()


def logs_in(scratch: Path) -> str:
    return "".join(log.read_text() for log in sorted(scratch.glob("*.log")))


def forth_and_back(things: Iterable, turn: int) -> list:
    """So that none always follows another."""
    return list(things)[:: -1 if turn % 2 else 1]


def ratios_in_turns(bare: Job, other: Job, steps: int) -> Iterator[float]:
    """The other's median step over the bare job's, in each turn until one of them ends."""
    for turn in count():
        ms = {job: job.run(steps) for job in forth_and_back((bare, other), turn)}
        if not all(ms.values()):
            return
        yield statistics.median(ms[other]) / statistics.median(ms[bare])


def median_excess(title: str, ratios: list[float]) -> float:
    """How far the median lies above 1. It is printed, with the quartiles."""
    median = statistics.median(ratios) - 1
    line = f"{title}, median of {len(ratios)}: {median:+.1%}"
    if len(ratios) > 1:
        low, _, high = (each - 1 for each in statistics.quantiles(ratios, method="inclusive"))
        line += f" (quartiles {low:+.1%}, {high:+.1%})"
    print(line)
    return median


class Turn:
    """Counts the steps of the first optimizer that takes one; another may wrap it."""

    def __init__(self) -> None:
        self.optimizer, self.line, self.steps, self.ends = None, None, FIRST_STEPS, []
        self.lock, self.waited_s, self.real_clock = None, 0.0, time.monotonic

    def clock(self) -> float:
        """It stands still between turns, or `watch` would spend a share of the waits on looks."""
        return self.real_clock() - self.waited_s

    def queue(self) -> None:
        """Makes the first forward pass wait until no other such job is in its first steps."""
        from torch.nn.modules.module import register_module_forward_pre_hook

        def wait(*_) -> None:
            hook.remove()
            fcntl.flock(self.lock, fcntl.LOCK_EX)

        self.lock = os.open(Path(os.environ["TURNS"]).parent, os.O_RDONLY)
        hook = register_module_forward_pre_hook(wait)

    def after_step(self, optimizer, *_) -> None:
        import torch

        self.optimizer = self.optimizer or optimizer
        if optimizer is self.optimizer:
            self.ends.append(time.perf_counter())
        if len(self.ends) < self.steps:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self.lock is not None:
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            fcntl.flock(self.lock, fcntl.LOCK_UN)
        if self.line is None:
            client = socket.socket(socket.AF_UNIX)
            client.connect(os.environ["TURNS"])
            self.line = client.makefile("rw")
        print(*self.ends, file=self.line, flush=True)
        began = self.real_clock()
        self.steps, self.ends = int(self.line.readline()), []
        self.waited_s += self.real_clock() - began


def main() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook((turn := Turn()).after_step)
    time.monotonic = turn.clock
    if "ONE_AT_A_TIME" in os.environ:
        turn.queue()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    if sys.path[0] == str(EXAMPLES):
        import model

        model.train = functools.partial(model.train, steps=ALL_STEPS)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
