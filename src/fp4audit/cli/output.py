"""Where a command's result goes: standard output, `-o` files, and the folder of saved runs."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from fp4audit.capture.destinations import discard, require_apart, require_writable
from fp4audit.errors import InputError
from fp4audit.render import formats

__all__ = ["RUNS_FOLDER", "claim_outputs", "require_writable", "show"]
RUNS_FOLDER = Path("fp4audit-runs")


def claim_outputs(
    outputs: Sequence[Path],
    writers: formats.Writers,
    inputs: Iterable[Path],
    config: Path | None,
    saved: Sequence[Path] = (),
) -> None:
    """Refuse a bad file name before any time is spent, and clear away earlier reports."""
    from fp4audit.policy.files import find_config

    for path in outputs:
        formats.format_of(path, writers)
    for path in (*outputs, *saved):
        require_writable(path)
    with suppress(InputError):  # loading the settings tells of it
        config = config or find_config(Path.cwd())
    require_apart([*outputs, *saved], [*inputs, *filter(None, [config])])
    discard(outputs)


def show(
    result: object, writers: formats.Writers, format_name: str, outputs: Sequence[Path]
) -> None:
    """A file that cannot be written costs none of the others."""
    failures = []
    for path in outputs:
        try:
            with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
                formats.write(result, writers, formats.format_of(path, writers), file)
        except OSError as error:
            failures.append(f"{path}: cannot be written: {error.strerror}")
            with suppress(InputError):
                discard([path])
    formats.write(result, writers, format_name, sys.stdout)
    if failures:
        # A second document would spoil the JSON.
        click.get_current_context().meta.pop("format", None)
        raise InputError("; ".join(failures))
