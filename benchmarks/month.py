"""A constructed month on 512 ranks: python benchmarks/month.py. Needs torch, but no GPU.

The month's gauges are random. Its last look is a real one of 320 layers, handed in by every rank
and judged by the real watcher. Then `report` is timed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from constructed_looks import Job, month, read  # noqa: E402

from fp4audit.probe.plan import PLAN_VARIABLE, Plan  # noqa: E402
from fp4audit.watch.telling import Teller  # noqa: E402
from fp4audit.watch.watcher import Watcher  # noqa: E402

RANKS, LAYERS, RUNS = 512, 320, 5
MOST_BYTES, MOST_S = 1e9, 10


def real_look(folder: Path) -> list:
    """With no watcher, it stays in the inbox."""
    variables = {
        "PYTHONPATH": str(ROOT / "src" / "fp4audit" / "probe" / "boot"),
        PLAN_VARIABLE: Plan(str(folder), "none", numerics=True, every=200).encode(),
    }
    job = [sys.executable, ROOT / "tests" / "jobs" / "campaign.py", "13", f"layers={LAYERS}"]
    subprocess.run(job, env=variables, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return read(next(folder.glob("looks/*-step12-*")))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def report_s(folder: Path, format_name: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "fp4audit", "report", "--format", format_name, folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        real, folder = real_look(Path(scratch)), Path(scratch, "watch")
        month(job := Job(folder, every=200, ranks=RANKS), real, LAYERS)
        job.look(real, job.step + 200)
        most_bytes, began = size_of(folder), time.process_time()
        Watcher(job.folder, job.folder.manifest(), Teller(folder, None, 0)).run(lambda: False)
        print(
            f"a look of {RANKS} ranks took the watcher {time.process_time() - began:.1f} s of CPU"
        )
        print(f"{size_of(folder) / 1e6:.1f} MB, and {most_bytes / 1e6:.1f} MB while a look waits")
        names = ("text", "json", "html")
        rounds = [[report_s(folder, name) for name in names] for _ in range(RUNS)]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        print(", ".join(f"{name} {s:.1f} s" for name, s in zip(names, medians, strict=True)))
    sys.exit(most_bytes > MOST_BYTES or max(medians) > MOST_S)


if __name__ == "__main__":
    main()
