"""Runs the command line in a fork of an interpreter that has already imported fp4audit.

Starting Python takes longer than most commands on a recording do.
"""

import multiprocessing
import os
import re
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

# Where these start real jobs, they run as a user's would.
_LAUNCHERS = ("check", "doctor", "preview", "watch")
_OF_REAL_JOBS = re.compile(r"\b(?:running|gpu|upstream)/")
# Any other variable may be one that Python or a library reads as it starts.
_READ_LATE = ("COLUMNS", "GITHUB_")
_context = multiprocessing.get_context("forkserver")


@cache
def _start_server():
    _context.set_forkserver_preload(["preloaded"])
    # The server does not get this process's sys.path, and skips in silence what it cannot import.
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()


def can_run(arguments, variables):
    is_read_late = all(name.startswith(_READ_LATE) for name in variables)
    starts_jobs = _OF_REAL_JOBS.search(os.environ.get("PYTEST_CURRENT_TEST", ""))
    return bool(arguments) and is_read_late and not (starts_jobs and arguments[0] in _LAUNCHERS)


def run(arguments, cwd, environment, stdin, timeout):
    """The exit code, standard output and standard error."""
    _start_server()
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for path, text in zip(streams, (stdin or "", "", ""), strict=True):
            path.write_text(text)
        place = Path(cwd or "").absolute()
        child = _context.Process(target=_main, args=(arguments, place, environment, streams))
        child.start()
        child.join(timeout)
        child.kill()
        assert child.exitcode is not None, "timed out"
        return child.exitcode, streams[1].read_text(), streams[2].read_text()


def _main(arguments, cwd, environment, streams):
    from fp4audit.cli import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    with open(0, closefd=False) as sys.stdin:
        main(arguments, prog_name="fp4audit")
