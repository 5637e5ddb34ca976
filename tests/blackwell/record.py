"""Records a job on the stand-in, as a scrubbed run that is marked as constructed.

python -m blackwell.record NAME FOLDER
"""

import os
import shlex
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fp4audit.capture.run_folder import NSYS_EXPORT
from fp4audit.data import tomllib
from fp4audit.loading import scrub
from fp4audit.readers.run_folder import RunFolder

from .names import RANGE

HERE = Path(__file__).parent
CASES = tomllib.loads((HERE / "expected.toml").read_text())
HOW = "run on Hopper, with reference arithmetic under the names of Blackwell's kernels"
_OPTIONS = "--profiler nsys --warmup 2 --steps 2 --no-reference --keep-trace"
_WITHOUT_ARITHMETIC = """
    CREATE TEMP TABLE spans AS SELECT globalTid, start, end FROM NVTX_EVENTS WHERE text = '{range}';
    CREATE INDEX launches ON CUPTI_ACTIVITY_KIND_RUNTIME (globalTid, start);
    DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL
    WHERE demangledName IN (
        SELECT id FROM StringIds WHERE value LIKE '%at::%' OR value LIKE '%_vectorized%'
    )
    AND (globalPid >> 24, correlationId) IN (
        SELECT call.globalTid >> 24, correlationId
        FROM spans CROSS JOIN CUPTI_ACTIVITY_KIND_RUNTIME AS call
        ON call.globalTid = spans.globalTid AND call.start BETWEEN spans.start AND spans.end
    );
    DELETE FROM NVTX_EVENTS WHERE text = '{range}';
    -- Most of the warm-up's are the probe's own, which looks at the numbers there.
    DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL
    WHERE demangledName IN (SELECT id FROM StringIds WHERE value LIKE '%at::%')
    AND start < (SELECT min(start) FROM NVTX_EVENTS WHERE text = 'fp4audit step 2');
"""


def environment():
    """What puts a command on the stand-in."""
    search_path = filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH")))
    return {"NVTE_PLUGIN": __package__, "PYTHONPATH": os.pathsep.join(search_path)}


def record(name, folder):
    """Returns the archive."""
    target = folder / f"{name}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        check = [sys.executable, "-m", "fp4audit", "check", "--save", f"{scratch}/run.fp4audit"]
        command = [*check, *_OPTIONS.split(), *shlex.split(CASES[name]["run"])]
        subprocess.run(command, cwd=HERE / "jobs", env=os.environ | environment(), check=False)
        run = RunFolder(Path(scratch, "run.trace"))
        replace(run.manifest, constructed=HOW).save(run.path)
        with closing(sqlite3.connect(run.path / NSYS_EXPORT)) as trace:
            trace.executescript(_WITHOUT_ARITHMETIC.format(range=RANGE))
        scrub.pack([run.path], target)
    return target


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
