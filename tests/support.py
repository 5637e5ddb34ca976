"""Runs the real command line, and finds the recordings."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import forked
import pytest

from fp4audit.audit import store
from fp4audit.capture.nsys import find_nsys

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
RECORDINGS = EXAMPLES / "recordings"
RUNS = EXAMPLES / "runs"
DEMOS = EXAMPLES / "demos"
JOBS = ROOT / "tests" / "jobs"
FP4AUDIT = [sys.executable, "-m", "fp4audit"]
_LONGEST_S = 600

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
needs_nsys = pytest.mark.skipif(not find_nsys(), reason="needs nsys")


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))

    @property
    def text(self):
        """Standard output with its line wrapping undone."""
        return " ".join(self.stdout.split())

    def findings(self, rule):
        return [finding for finding in self.json["findings"] if finding["rule"] == rule]

    @property
    def gaps(self):
        return " ".join(f"{gap['message']} {gap['fix']}" for gap in self.json["gaps"])


def fp4audit(*arguments, cwd=None, env=None, stdin=None):
    """Runs a command. An empty `env` asks for an interpreter of its own."""
    words = list(map(str, arguments))
    if env != {} and forked.can_run(words, env or {}):
        return Result(*forked.run(words, cwd, os.environ | (env or {}), stdin, _LONGEST_S))
    done = subprocess.run(
        [*FP4AUDIT, *words],
        cwd=cwd,
        env=os.environ | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=_LONGEST_S,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def real(name):
    return RECORDINGS / f"{name}.fp4audit"


def recording(name):
    return store.load(real(name))


def saved(audit, folder, how="changed by a test"):
    """The file of an audit that a test has changed, marked as constructed."""
    audit.run.constructed = audit.run.constructed or how
    store.save(audit, folder / "constructed.fp4audit")
    return folder / "constructed.fp4audit"


def as_file(audit, folder):
    """Takes a recording's name, or a changed audit."""
    return real(audit) if isinstance(audit, str) else saved(audit, folder)


def report_on(audit, folder, *options):
    return fp4audit("report", "--format", "json", *options, as_file(audit, folder), cwd=folder)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])
