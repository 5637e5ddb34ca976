"""How fast `report` reads large traces: python benchmarks/read_traces.py.

Needs Linux, nsys and 5 GB of temporary space, but no GPU. The commands run in turn, for a fixed
number of rounds, each in a new process and with its input dropped from the page cache. Every
report's GEMM counts are checked. Exits with 1 if a median misses its target.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tiling import tile_as_kineto, tile_export, unpack

from fp4audit.capture.nsys import find_nsys, version

SOURCE = Path(__file__).parents[1] / "tests" / "data" / "traces" / "te_fp8_long.sqlite.xz"
ROUNDS, COPIES, GROWTH, KINETO_BYTES = 3, 8, 10, 10**9
LEAST_SPEEDUP, MOST_MB, MOST_KINETO_MB = 10, 500, 1000
# Sorting, and the noise of a shared machine, make linear growth a little more than GROWTH.
MOST_TIME_GROWTH = 1.2 * GROWTH


class Case(NamedTuple):
    command: list[str]
    file: Path
    copies: int | None = None  # of the source, for a report


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def run(case: Case) -> tuple[Cost, bytes]:
    with case.file.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*case.command, case.file], **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - started
    if status:
        sys.exit(f"{case.command} failed on {case.file.name}")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6), output


def gemm_calls(report: bytes) -> int:
    return sum(gemm["calls"] for gemm in json.loads(report)["gemms"])


def make_cases(source: Path, nsys: Path, report: list[str]) -> dict[str, Case]:
    folder = source.parent
    base = tile_export(source, folder / "base.sqlite", COPIES)
    large = tile_export(source, folder / "large.sqlite", COPIES * GROWTH)
    kineto = folder / "kineto.json"
    kineto_copies = tile_as_kineto(source, kineto, KINETO_BYTES)
    stats = [str(nsys), "stats", "-r", "nvtx_kern_sum"]
    return {
        "nsys stats": Case(stats, Path(shutil.copyfile(base, folder / "for_nsys.sqlite"))),
        "report": Case(report, base, COPIES),
        "report, larger": Case(report, large, COPIES * GROWTH),
        "report, Kineto": Case(report, kineto, kineto_copies),
    }


def measure(cases: dict[str, Case], calls_in_source: int) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            cost, output = run(case)
            costs[name].append(cost)
            if case.copies and gemm_calls(output) != case.copies * calls_in_source:
                sys.exit(f"{name} miscounted the GEMMs")
    medians = {}
    for name, runs in costs.items():
        medians[name] = median = Cost(*map(statistics.median, zip(*runs, strict=True)))
        print(
            f"{name:15} {cases[name].copies or COPIES:3} copies, "
            f"{cases[name].file.stat().st_size / 1e6:5.0f} MB: {median.wall_s:5.1f} s "
            f"({min(runs).wall_s:.1f} to {max(runs).wall_s:.1f}), {median.cpu_s:5.1f} s of CPU, "
            f"peak {median.peak_mb:.0f} MB"
        )
    return medians


def main() -> None:
    nsys = find_nsys() or sys.exit("nsys was not found")
    print(f"nsys {version(nsys)}, {os.cpu_count()} cores, medians of {ROUNDS} rounds", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source = unpack(SOURCE, Path(folder, "source.sqlite"))
        report = [sys.executable, "-m", "fp4audit", "report", "--format", "json"]
        calls = gemm_calls(run(Case(report, source))[1])
        stats, base, large, kineto = measure(make_cases(source, nsys, report), calls).values()
    speedup = stats.wall_s / base.wall_s
    time_growth, memory_growth = large.wall_s / base.wall_s, large.peak_mb / base.peak_mb
    print(f"{speedup:.1f} times as fast as nsys stats")
    print(
        f"{GROWTH} times the size: {time_growth:.1f} times the time, {memory_growth:.1f} the memory"
    )
    sys.exit(
        speedup < LEAST_SPEEDUP
        or base.peak_mb > MOST_MB
        or time_growth > MOST_TIME_GROWTH
        or memory_growth > GROWTH
        or kineto.peak_mb > MOST_KINETO_MB
    )


if __name__ == "__main__":
    main()
