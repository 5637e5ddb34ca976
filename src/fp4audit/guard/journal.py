"""The record of what a job has really made, and its removal.

Each line is written before the change that it tells of, so a kill at any moment loses nothing.
"""

import json
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fp4audit.guard.libc import identity
from fp4audit.guard.stamps import is_anothers

# Beside new files, this hidden folder tells the supervisors of other nodes that they are the job's.
MARKS = f".fp4audit-{os.getuid()}"


class Entry(NamedTuple):
    """A file, link or folder of the job's."""

    path: str
    identity: str | None  # None while it is being made, and empty if that failed
    lineage: list[int]  # the process that made it, and its ancestors


class FolderTimes(NamedTuple):
    path: str
    original_ns: int
    left_ns: int  # after our latest change. Any other time is somebody else's doing.


class Journal:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def write(self, line: Entry | FolderTimes) -> None:
        os.write(self._descriptor, f"{json.dumps([type(line).__name__, *line])}\n".encode())


def mark_of(path: str, its_identity: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, MARKS, f"{its_identity}-{zlib.crc32(os.fsencode(name))}")


def entries(journal: Path) -> list[Entry]:
    return [entry for of_folder in _read(journal)[0].values() for entry in of_folder]


def undo(journal: Path, but_for: Container[str] = ()) -> list[str]:
    """Remove what the job made, unless another job has made it its own. Returns what resisted."""
    by_folder, times = _read(journal)
    resisted = []
    for folder in sorted(by_folder, key=len):
        for entry in by_folder[folder]:
            _unlock_folder(entry)
    for folder in sorted(by_folder.keys() | times.keys(), key=len, reverse=True):
        is_untouched = folder in times and _modified_ns(folder) == times[folder].left_ns
        for entry in by_folder[folder]:
            try:
                if entry.path not in but_for:
                    _remove(entry)
            except OSError:
                resisted.append(entry.path)
        with suppress(OSError):
            os.rmdir(os.path.join(folder, MARKS))
        if is_untouched:
            # A job may take the folder that changed last for its newest checkpoint.
            with suppress(OSError):
                os.utime(folder, ns=(os.stat(folder).st_atime_ns, times[folder].original_ns))
    return resisted


def _read(journal: Path) -> tuple[dict[str, list[Entry]], dict[str, FolderTimes]]:
    """Both by folder."""
    latest: dict[tuple[str, str | None], Entry] = {}
    times = {}
    for line in journal.read_bytes().splitlines():
        with suppress(ValueError):  # the disk was full
            kind, *fields = json.loads(line)
            if kind == FolderTimes.__name__:
                times[fields[0]] = FolderTimes(*fields)
            else:
                entry = Entry(*fields)
                latest.pop((entry.path, None), None)
                latest.setdefault((entry.path, entry.identity), entry)
    by_folder = defaultdict(list)
    for entry in latest.values():
        by_folder[os.path.dirname(entry.path)].append(entry)
    return by_folder, times


def _unlock_folder(entry: Entry) -> None:
    """A job may make its finished checkpoint read-only."""
    with suppress(OSError):
        mode = os.lstat(entry.path).st_mode
        if stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU and entry.identity == identity(entry.path):
            os.chmod(entry.path, mode | stat.S_IRWXU)


def _remove(entry: Entry) -> None:
    path = entry.path
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(path)
        has_contents = stat.S_ISREG(status.st_mode) and status.st_size
        if entry.identity is None:
            is_ours = not has_contents
        else:
            is_there = entry.identity == identity(path)
            is_ours = is_there and not is_anothers(path, mark_of(path, entry.identity))
        if is_ours:
            if not stat.S_ISDIR(status.st_mode):
                os.unlink(path)
            elif not _remove_folder(path) and os.path.exists(os.path.join(path, MARKS)):
                return  # the last node to leave it removes it, and its mark
    if entry.identity:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(mark_of(path, entry.identity))


def _remove_folder(path: str) -> bool:
    """It stays if it holds a cache, or the files of another job."""
    with suppress(OSError):
        os.rmdir(path)
        return True
    return False


def _modified_ns(folder: str) -> int | None:
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return None
