"""How `report` scales with ranks: python benchmarks/many_ranks.py. Needs no GPU.

Replicates a real 80-layer audit to 256 and to 1,024 ranks, eight to a file, puts one layer of one
rank in BF16, and judges each folder five times.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from fp4audit.audit import store
from fp4audit.audit.model import Audit

RECORDING = Path(__file__).parents[1] / "examples" / "recordings" / "deep.fp4audit"
SIZES, RANKS_PER_NODE, RUNS = (256, 1024), 8, 5
FAULTY_RANK, FAULTY_LAYER = 77, "layers.40."
MOST_SECONDS_A_RANK, MOST_BYTES, MOST_LINES = 0.015, 10**9, 60


def write_job(source: Audit, folder: Path, world_size: int) -> None:
    for first in range(0, world_size, RANKS_PER_NODE):
        node = Audit(replace(source.run, world_size=world_size, constructed="replicated ranks"))
        node.format = source.format
        for table in store.TABLES:
            rows = getattr(source, table)
            if rows and hasattr(rows[0], "rank"):
                ranks = range(first, first + RANKS_PER_NODE)
                rows = [replace(row, rank=rank) for rank in ranks for row in rows]
            setattr(node, table, rows)
        for gemm in node.gemms:
            if gemm.rank == FAULTY_RANK and gemm.module.startswith(FAULTY_LAYER):
                gemm.executed = gemm.dispatched = "bf16"
        store.save(node, folder / f"node{first:04}.fp4audit")


def judge(folder: Path) -> tuple[float, int, str]:
    """Seconds, peak bytes and the report."""
    started = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    process = subprocess.Popen([sys.executable, "-m", "fp4audit", "report", folder], **pipes)
    report = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * 1024, report


def meets_targets(size: int, folder: Path) -> bool:
    write_job(store.load(RECORDING), folder, size)
    times, peaks, reports = zip(*(judge(folder) for _ in range(RUNS)), strict=True)
    seconds, peak, lines = statistics.median(times), max(peaks), len(reports[-1].splitlines())
    print(f"{size} ranks: {seconds:.1f} s; peak {peak / 1e6:.0f} MB; {lines} lines", flush=True)
    is_right = "rank-mismatch" in reports[-1] and lines <= MOST_LINES
    return is_right and seconds <= MOST_SECONDS_A_RANK * size and peak < MOST_BYTES


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        met = [meets_targets(size, Path(tempfile.mkdtemp(dir=scratch))) for size in SIZES]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
