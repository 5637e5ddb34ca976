"""Finding and calling Nsight Systems."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from fp4audit.errors import InputError
from fp4audit.probe.labels import CAPTURE_RANGE

_USUAL_PLACES = (
    "usr/local/cuda/bin/nsys",
    "usr/local/cuda-*/bin/nsys",
    "opt/nvidia/nsight-systems*/*/bin/nsys",
    "opt/nvidia/nsight-systems*/*/target-linux-*/nsys",
    "usr/local/cuda*/nsight-systems*/bin/nsys",
)
# Without --kill=none, nsys may send the job SIGTERM as the capture range ends.
_NEEDED = f"""--cuda-graph-trace=node --capture-range=nvtx --nvtx-capture={CAPTURE_RANGE}
    --capture-range-end=stop --kill=none --wait=primary""".split()
# Options that would take the trace, its time span or the probe away from fp4audit.
_RESERVED = """--output --delay --duration --start-later --stop-on-exit --command-file --run-as
    --export --inherit-environment --nvtx-domain-include --nvtx-domain-exclude""".split()  # noqa: SIM905
_CUDA = {"cuda", "cuda-sw", "cuda-hw"}
_DIRECTIVES = "NSYS_CONFIG_DIRECTIVES"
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


def environment() -> dict[str, str]:
    """What nsys needs in its environment."""
    return {
        # Left attached after the trace, CUPTI slows a host-bound step by a fifth.
        _DIRECTIVES: os.environ.get(_DIRECTIVES, "CuptiFinalizeOnStop=true"),
        "NSYS_NVTX_PROFILER_REGISTER_ONLY": "0",  # or it waits only for registered names
    }


def is_under_nsys() -> bool:
    return "NSYS_PROFILING_SESSION_ID" in os.environ


def require_compatible(options: Sequence[str]) -> None:
    """Refuse those of the user's options that would spoil the audit."""
    ours = [option.partition("=")[0] for option in _NEEDED] + _RESERVED
    for option in options:
        name, _, value = option.partition("=")
        # Without "=", nsys would take the next word for its value, or this one for the job.
        if not (re.fullmatch(r"--\w[\w-]*", name) and value):
            problem = "write one long option with its value, such as --cuda-flush-interval=100"
        elif clash := next((each for each in ours if each.startswith(name)), None):
            problem = f"the audit depends on {clash}, so it cannot be changed"
        elif name == "--trace" and not ("nvtx" in _values(option) and _CUDA & _values(option)):
            problem = "the audit needs cuda or cuda-sw, and nvtx, as in --trace=cuda,nvtx"
        else:
            continue
        raise InputError(f"--nsys-option {option}: {problem}")


def chosen_options(nsys: Path, given: Sequence[str]) -> list[str]:
    """The options that the user may change, with those changes."""
    cuda = "cuda-sw" if _has_software_tracing(nsys) else "cuda"
    # Sampling and GPU counters need privileges that containers lack.
    options = [f"--trace={cuda},nvtx", "--sample=none", "--cpuctxsw=none"]
    changed = {option.partition("=")[0] for option in given}
    return [*(option for option in options if option.partition("=")[0] not in changed), *given]


def may_trace_in_hardware(nsys: Path, options: Sequence[str]) -> bool:
    apis = {api for each in options if each.startswith("--trace=") for api in _values(each)}
    return "cuda-hw" in apis or ("cuda" in apis and _has_software_tracing(nsys))


def _has_software_tracing(nsys: Path) -> bool:
    """Whether nsys has `cuda-sw`. Its `cuda` then traces Blackwell in hardware, and may fail."""
    return "cuda-sw" in _output(nsys, "profile", "--help")


def _values(option: str) -> set[str]:
    return set(option.partition("=")[2].split(","))


def profile_command(nsys: Path, options: Sequence[str], report: Path) -> list[str]:
    """The command that profiles a job. It exports nothing, for which nsys would hold the job."""
    return [str(nsys), "profile", *options, *_NEEDED, f"--output={report.with_suffix('')}"]


def export_command(nsys: Path | str, report: Path, target: Path) -> list[str]:
    return [str(nsys), "export", "--type=sqlite", f"--output={target}", str(report)]


def version(nsys: Path) -> str | None:
    return next(reversed(_output(nsys, "--version").split()), None)


def _output(nsys: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(
            [nsys, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace") if result.returncode == 0 else ""


def export(nsys: Path | None, report: Path, target: Path) -> None:
    """Write a report's SQLite export. `nsys` is the program that the user named, if any."""
    elsewhere = "export it where it was recorded, with `nsys export --type sqlite`"
    if (nsys := find_nsys(nsys)) is None:
        raise InputError(
            f"{report}: only nsys can read this file, and none was found. Install Nsight Systems, "
            f"name it with --nsys, or {elsewhere}."
        )
    command = export_command(nsys, report, target)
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
