"""Where a command's result goes: standard output, `-o` files, and the folder of saved runs."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fp4audit.errors import InputError
from fp4audit.render import formats

RUNS_FOLDER = Path("fp4audit-runs")


def require_outputs(outputs: Sequence[Path], writers: formats.Writers) -> None:
    """Refuse a bad file name before any time is spent."""
    for path in outputs:
        formats.format_of(path, writers)
        require_writable(path)


def show(
    result: object, writers: formats.Writers, format_name: str, outputs: Sequence[Path]
) -> None:
    for path in outputs:
        try:
            with path.open("w", encoding="utf-8") as file:
                formats.write(result, writers, formats.format_of(path, writers), file)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    formats.write(result, writers, format_name, sys.stdout)


def require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot make its folder: {error.strerror}") from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: cannot be written")
