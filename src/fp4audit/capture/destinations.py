"""Decides what an output may replace: only a file of its own kind that fp4audit wrote."""

import json
import lzma
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fp4audit import limits
from fp4audit.capture.run_folder import is_run_folder
from fp4audit.errors import InputError

_HEAD_BYTES = 1 << 14
_AUDITS = "*.fp4audit"
_NEVER_READ = {".html", ".htm", ".md", ".xml", ".sarif"}
_AUDIT_START = re.compile(rb"SQLite format 3\0.{52}FP4A", re.DOTALL)
_BENCH_START = re.compile(rb'\{\s*"schema": \d+,\s*"kind": "fp4audit bench"')
# How each format of `check`, `compare`, `preview` and `bench` begins, or did in an earlier release.
_REPORT_START = re.compile(
    rb"""(?sx) \{\s*"schema":\ \d+,\s*"(?:verdict|recipe)":
    | \{\s*"\$schema":\ "[^"]*sarif[^[]*\[[^[]*"name":\ "fp4audit"
    | <\?xml[^>]*>\s*<testsuites\ name="fp4audit"
    | <!doctype\ html>.*\|\ fp4audit[\w\ ]*</title>
    | \#\#\ fp4audit\ (?:PASS|FAIL|INCONCLUSIVE)
    | base\s.*\ncandidate\s
    | (?:fp4audit\ )?(?:NVFP4|MXFP8|FP8)\ preview\b
    | fp4audit\ bench:\s"""
)
# A person's notes may begin as a text report does, but they hold no verdict line.
_TEXT_STARTS = (b"fp4audit:", b"fp4audit compare:")
_VERDICT_LINE = re.compile(rb"(?m)^(?:PASS|FAIL|INCONCLUSIVE)\b")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class Kind(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]


def begins_like_an_audit(head: bytes) -> bool:
    return bool(_AUDIT_START.match(head))


def is_audit(path: Path) -> bool:
    return begins_like_an_audit(head_of(path))


def is_report(path: Path) -> bool:
    head = _COLOUR.sub(b"", head_of(path))
    if not head.startswith(_TEXT_STARTS):
        return bool(_REPORT_START.match(head))
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _HEAD_BYTES, 0))
        return bool(_VERDICT_LINE.search(_COLOUR.sub(b"", file.read())))


def is_bench_results(path: Path) -> bool:
    return bool(_BENCH_START.match(head_of(path)))


def has_timings(path: Path) -> bool:
    """Whether these are results of `bench` that took a GPU to make."""
    if not is_bench_results(path):
        return False
    with suppress(ValueError, KeyError, TypeError, RecursionError, InputError):
        document = json.loads(limits.read_small_file(path, limits.BENCH_FILE_BYTES, "results"))
        return any(each["passes"] for each in document["record"]["measurements"])
    return True


def is_packed_run(path: Path) -> bool:
    """Whether `--share` wrote this: it holds a folder named runs, of no date."""
    import tarfile

    with suppress(lzma.LZMAError, tarfile.TarError):
        header = lzma.LZMADecompressor().decompress(head_of(path), tarfile.BLOCKSIZE)
        first = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        return (first.name, first.mtime) == ("runs", 0)
    return False


AUDIT = Kind("an audit", is_audit)
REPORT = Kind("a report of fp4audit", is_report)
BENCH_RESULTS = Kind("results of `bench`", is_bench_results)
PACKED_RUN = Kind("a run that fp4audit packed", is_packed_run)


def require_replaceable(path: Path, kind: Kind) -> None:
    """Refuses to overwrite a file of another kind, such as a script or a checkpoint."""
    require_writable(path)
    if path.is_file() and path.stat().st_size and not kind.recognises(path):
        raise InputError(
            f"{path}: it is not {kind.name}, and this would overwrite it; choose another name, "
            "or remove it"
        )


def require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot make its folder: {error.strerror}") from error
    try:
        is_writable = not stat.S_ISDIR(path.stat().st_mode) and os.access(path, os.W_OK)
    except FileNotFoundError:
        is_writable = os.access(Path(os.path.realpath(path)).parent, os.W_OK)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    if not is_writable:
        raise InputError(f"{path}: cannot be written")


def require_apart(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    taken = files_in_use(inputs)
    for path in outputs:
        if (own := identity(path)) in taken:
            raise InputError(f"{path}: it would overwrite {taken[own]}; choose another name")
        taken[own] = "another output"


def files_in_use(inputs: Iterable[Path]) -> dict[object, str]:
    """What no output may be, by its identity."""
    taken = {identity(path): f"the input {path}" for path in inputs}
    for descriptor, name in ((2, "standard error"), (1, "standard output")):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                taken[status.st_dev, status.st_ino] = name
    return taken


def identity(path: Path) -> object:
    """What tells one file from another. A link counts as the file that it leads to."""
    with suppress(OSError, ValueError):
        return (status := path.stat()).st_dev, status.st_ino
    return os.path.realpath(path)


def files_read(paths: Iterable[Path]) -> Iterator[Path]:
    """These paths, and what is judged in those that are folders. An earlier report is not."""
    for path in paths:
        yield path
        with suppress(OSError):
            for file in list(path.glob(_AUDITS)) or path.iterdir():
                if is_run_folder(file):
                    yield from file.iterdir()
                elif not (file.suffix in _NEVER_READ or is_report(file) or is_bench_results(file)):
                    yield file


def head_of(path: Path) -> bytes:
    """The first bytes of a readable file. A pipe gives none, as it would lose what is read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""
