"""Keeps a command's outputs off its inputs and off each other, and clears those of earlier runs."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fp4audit.capture.run_folder import is_run_folder
from fp4audit.errors import InputError

_AUDITS = "*.fp4audit"
_AUDIT_START = re.compile(rb"SQLite format 3\0.{52}FP4A", re.DOTALL)
_REPORT_START = re.compile(rb'fp4audit|\{\s*"schema":')
_NEVER_READ = {".html", ".htm", ".md", ".xml", ".sarif"}


def require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot make its folder: {error.strerror}") from error
    try:
        is_writable = not stat.S_ISDIR(path.stat().st_mode) and os.access(path, os.W_OK)
    except FileNotFoundError:
        is_writable = os.access(path.parent, os.W_OK)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    if not is_writable:
        raise InputError(f"{path}: cannot be written")


def require_apart(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Links count as the files that they lead to."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    with suppress(OSError):
        if stat.S_ISREG((status := os.fstat(1)).st_mode):
            taken[status.st_dev, status.st_ino] = "standard output"
    for path in outputs:
        if (identity := _identity(path)) in taken:
            raise InputError(f"{path}: it would overwrite {taken[identity]}; choose another name")
        taken[identity] = "another output"


def require_audit_or_nothing(path: Path) -> None:
    """An audit may have any name, so a slip could name a script or a checkpoint."""
    if _start_of(path) and not is_audit(path):
        raise InputError(f"{path}: it is no audit, and saving would overwrite it")
    require_writable(path.with_name(f".{path.name}.{os.getpid()}.partial"))  # as it is written


def is_audit(path: Path) -> bool:
    return bool(_AUDIT_START.match(_start_of(path)))


def files_read(paths: Iterable[Path]) -> Iterator[Path]:
    """These paths, and what is judged in those that are folders. An earlier report is not."""
    for path in paths:
        yield path
        with suppress(OSError):
            for file in list(path.glob(_AUDITS)) or path.iterdir():
                if is_run_folder(file):
                    yield from file.iterdir()
                elif file.suffix not in _NEVER_READ and not _REPORT_START.match(_start_of(file)):
                    yield file


def discard(paths: Iterable[Path]) -> None:
    """Before any work, so that an earlier result cannot be taken for that of a run that fails."""
    for path in paths:
        try:
            if path.is_file() and not path.is_symlink() and os.access(path.parent, os.W_OK):
                path.unlink(missing_ok=True)
            elif path.is_symlink() and is_audit(path):
                path.unlink()  # as saving would: what it leads to is an earlier run's own file
            elif path.is_file():
                path.write_bytes(b"")
        except OSError as error:
            raise InputError(f"{path}: cannot be replaced: {error.strerror}") from error


def _identity(path: Path) -> object:
    with suppress(OSError, ValueError):
        return (status := path.stat()).st_dev, status.st_ino
    return os.path.realpath(path)


def _start_of(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(100)
    return b""
