"""The looks that ranks have handed in, gathered by step."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fp4audit.capture.run_folder import decode_event
from fp4audit.errors import InputError
from fp4audit.probe.events import Look
from fp4audit.probe.folders import LOOK_NAME
from fp4audit.readers.run_folder import ProcessRecord
from fp4audit.watch.folder import unpack

# Ranks end a step together, so only their clocks can set their looks apart.
_CLOCK_ERROR_US = 120e6


@dataclass
class Batch:
    """The ranks' looks at one step."""

    step: int
    world_size: int
    time_us: int  # of the first
    files: dict[int, Path] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return len(self.files) >= self.world_size

    def read(self) -> Iterator[tuple[Look, ProcessRecord]]:
        """One rank at a time. A file that is gone or damaged leaves its rank unwatched."""
        for _, path in sorted(self.files.items()):
            with suppress(OSError, ValueError, InputError):
                look, *events = map(decode_event, unpack(path).splitlines())
                record = ProcessRecord(0)
                for event in events:
                    record.add(event)
                if isinstance(look, Look):
                    yield look, record

    def delete(self) -> None:
        for path in self.files.values():
            path.unlink(missing_ok=True)


def batches(inbox: Path) -> list[Batch]:
    """The oldest first. A job that has gone back hands in a step again."""
    try:
        names = os.listdir(inbox)  # noqa: PTH208
    except FileNotFoundError:
        return []
    found: list[Batch] = []
    latest: dict[tuple[int, int], Batch] = {}
    files = [(list(map(int, m.groups())), m[0]) for m in map(LOOK_NAME.fullmatch, names) if m]
    for (time_us, step, rank, world_size), name in sorted(files):
        batch = latest.get((step, world_size))
        if batch is None or rank in batch.files or time_us > batch.time_us + _CLOCK_ERROR_US:
            found.append(batch := Batch(step, world_size, time_us))
            latest[step, world_size] = batch
        batch.files[rank] = inbox / name
    return found
