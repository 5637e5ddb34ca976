"""Checks short jobs without torch in the working folder, and tells what became of its files."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from scripts import CHECK, PYTHON
from support import FP4AUDIT, fp4audit

PRECIOUS = "weeks of training"
SAVE = ("--save", "../run.fp4audit")
# What the probe does after the first step of a job that has no other node.
TRAINS_ALONE = """touch "$(echo "$FP4AUDIT_PLAN" | cut -d'"' -f4)/alone"\n"""


def old(*names, content=PRECIOUS):
    """Files from yesterday."""
    yesterday = time.time() - 24 * 3600
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(path, (yesterday, yesterday))


def state(folder="."):
    """Every name, with its mode, time of change and contents."""
    found = {}
    for path in Path(folder).rglob("*"):
        contents = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path)] = (path.lstat().st_mode, path.lstat().st_mtime_ns, contents)
    return found


def python(code):
    """A line of shell that runs this code."""
    return f"{PYTHON} - <<'END'\n{dedent(code)}\nEND\n"


def arguments(script, *options):
    return (*CHECK, *SAVE, *options, "--", "bash", "-ec", dedent(script) + "\necho DONE")


def check(script, *options, env=None):
    """The script stops at its first failure. `.lines` are those of standard error."""
    result = fp4audit(*arguments(script, *options), env=env)
    result.lines = result.stderr.splitlines()
    return result


def check_to_its_end(script, *options, env=None):
    result = check(script, *options, env=env)
    assert "DONE" in result.lines, result.stderr
    return result


@contextmanager
def started(script, *options, under=()):
    """A check in the background. `.until(line)` waits for a line of the job's."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*under, *FP4AUDIT, *map(str, arguments(script, *options))]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.until = lambda wanted: next(
            line for line in process.stderr if line.startswith(wanted)
        )
        try:
            yield process
        finally:
            process.terminate()


def eventually(condition):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if condition():
                return True
        except FileNotFoundError:  # it was being removed
            pass
        time.sleep(0.05)
    return False
