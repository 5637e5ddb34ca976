"""Where a command's result goes: standard output, `-o` files, and the folder of saved runs."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from fp4audit.capture import destinations
from fp4audit.capture.destinations import Kind
from fp4audit.errors import InputError
from fp4audit.files import written_whole
from fp4audit.render import formats

RUNS_FOLDER = Path("fp4audit-runs")
MERGED = "merged"  # the name of the audit that `report` saves in a folder


def with_settings(inputs: Iterable[Path], config: Path | None) -> list[Path]:
    """A command's inputs, and the settings' file that it will read."""
    from fp4audit.policy.files import find_config

    with suppress(InputError):  # loading the settings tells of all that is amiss
        config = config or find_config(Path.cwd(), tell=lambda _: None)
    return [*inputs, *filter(None, [config])]


def claim(files: Sequence[tuple[Path, Kind]], inputs: Iterable[Path]) -> None:
    """Refuse a bad name for an output before any time is spent."""
    for path, _ in files:
        destinations.require_writable(path)
    destinations.require_apart([path for path, _ in files], inputs)
    for path, kind in files:
        destinations.require_replaceable(path, kind)


class Outputs:
    """Standard output and the `-o` files of one command."""

    def __init__(self, writers: formats.Writers, format_name: str, paths: Sequence[Path]) -> None:
        self.writers, self.format_name, self.paths = writers, format_name, paths

    def kinds(self, **by_format: Kind) -> list[tuple[Path, Kind]]:
        """What each file may replace: a report, unless its format is named here."""
        return [
            (path, by_format.get(formats.format_of(path, self.writers), destinations.REPORT))
            for path in self.paths
        ]

    def remove_earlier_verdicts(self, inputs: Iterable[Path]) -> None:
        """Deletes earlier reports, so that none is taken for that of a command that fails."""
        in_use = destinations.files_in_use(inputs)
        for path in filter(destinations.is_report, self.paths):
            if destinations.identity(path) in in_use or not os.access(path, os.W_OK):
                continue
            try:
                path.resolve().unlink(missing_ok=True)  # nodes may share it
            except OSError:  # only the file is ours to write, not its folder
                path.write_bytes(b"")

    def show(self, result: object) -> None:
        """Writes every output. A file that cannot be written costs none of the others."""
        failures = []
        for path in self.paths:
            try:
                with (
                    written_whole(path) as draft,
                    draft.open("w", encoding="utf-8", errors="backslashreplace") as file,
                ):
                    formats.write(result, self.writers, formats.format_of(path, self.writers), file)
            except OSError as error:
                failures.append(f"{path}: cannot be written: {error.strerror}")
        formats.write(result, self.writers, self.format_name, sys.stdout)
        if failures:
            # A second document would spoil the JSON.
            click.get_current_context().meta.pop("format", None)
            raise InputError("; ".join(failures))


def require_archive_name(share: Path | None) -> None:
    if share and not share.name.endswith(".tar.xz"):
        raise InputError(f"--share {share}: the name must end in .tar.xz")
