"""Becomes the job, which thus has its own process, streams, signals and exit code."""

import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from fp4audit.capture.command import path_with_probe
from fp4audit.capture.processes import is_alive
from fp4audit.probe.plan import PLAN_VARIABLE, Plan
from fp4audit.wording import say

_NICENESS = 10


def become(command: list[str], plan: Plan) -> NoReturn:
    for each in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a job would too
        signal.signal(each, signal.SIG_DFL)
    additions = {"PYTHONPATH": path_with_probe(), PLAN_VARIABLE: plan.encode()}
    os.execvpe(command[0], command, os.environ | additions)


def beside(work: Callable[[Callable[[], bool]], None]) -> None:
    """Runs `work` in a process that is no child of this one, which a job might wait for.

    It is given a test of whether the job still runs.
    """
    job = psutil.Process()
    try:
        if child := os.fork():
            os.waitpid(child, 0)
            return
    except OSError as error:
        say(f"cannot start the watcher: {error.strerror}. The job goes on.")
        return
    try:
        os.setsid()
        if not os.fork():
            _let_go()
            work(lambda: is_alive(job))
    except Exception:
        say(f"the watcher has failed. The job goes on.\n{traceback.format_exc()}")
    finally:
        os._exit(0)


def _let_go() -> None:
    """Leave the job all but standard error."""
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.closerange(3, max(int(each.name) for each in Path("/dev/fd").iterdir()) + 1)
    # A scheduler warns every process of a job with one of these.
    for each in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    os.nice(_NICENESS)
