"""Finding and calling Nsight Systems."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from fp4audit.errors import InputError
from fp4audit.probe.events import CAPTURE_RANGE

_USUAL_PLACES = (
    "usr/local/cuda/bin/nsys",
    "usr/local/cuda-*/bin/nsys",
    "opt/nvidia/nsight-systems*/*/bin/nsys",
    "opt/nvidia/nsight-systems*/*/target-linux-*/nsys",
    "usr/local/cuda*/nsight-systems*/bin/nsys",
)
# CUDA and NVTX only: sampling and GPU counters need privileges that containers lack.
# Without --kill=none, nsys may send the job SIGTERM as the capture range ends.
_OPTIONS = f"""--trace=cuda,nvtx --sample=none --cpuctxsw=none --cuda-graph-trace=node
    --capture-range=nvtx --nvtx-capture={CAPTURE_RANGE} --capture-range-end=stop
    --kill=none --wait=primary --export=sqlite"""
# Without this, nsys only waits for ranges whose names were registered.
ENVIRONMENT = {"NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"}
INSTALL_ADVICE = "Install Nsight Systems, name it with --nsys, or use --profiler torch."


def find_nsys(given: Path | None = None) -> Path | None:
    if given is not None:
        if not shutil.which(given.absolute()):
            raise InputError(f"--nsys {given}: no such program")
        return given.absolute()
    if on_path := shutil.which("nsys"):
        return Path(on_path)
    installed = (
        path for place in _USUAL_PLACES for path in sorted(Path("/").glob(place), reverse=True)
    )
    return next((path for path in installed if os.access(path, os.X_OK)), None)


def is_under_nsys() -> bool:
    return "NSYS_PROFILING_SESSION_ID" in os.environ


def profile_command(nsys: Path, report_stem: Path) -> list[str]:
    return [str(nsys), "profile", *_OPTIONS.split(), f"--output={report_stem}"]


def version(nsys: Path) -> str | None:
    try:
        result = subprocess.run([nsys, "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.split()[-1] if result.returncode == 0 and result.stdout.split() else None


def export(nsys: Path | None, report: Path, target: Path) -> None:
    """Write a report's SQLite export. `nsys` is the program that the user named, if any."""
    elsewhere = "export it where it was recorded, with `nsys export --type sqlite`"
    if (nsys := find_nsys(nsys)) is None:
        raise InputError(
            f"{report}: only nsys can read this file, and none was found. Install Nsight Systems, "
            f"name it with --nsys, or {elsewhere}."
        )
    command = [str(nsys), "export", "--type=sqlite", f"--output={target}", str(report)]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise InputError(f"{report}: cannot run {nsys}: {error.strerror}") from error
    if result.returncode == 0 and target.is_file():
        return
    said = " ".join((result.stderr or result.stdout).split())[-400:] or "nothing"
    named = f"nsys {version(nsys) or 'of unknown version'}"
    upgrade = f"install a newer Nsight Systems, name one with --nsys, or {elsewhere}"
    if re.search(r"newer|version|upgrade|update", said, re.IGNORECASE):
        raise InputError(f"{report}: {named} is too old for it; {upgrade}. It said: {said}")
    raise InputError(
        f"{report}: {named} cannot export it. The file is cut or damaged, or that nsys is older "
        f"than the report; if so, {upgrade}. It said: {said}"
    )
