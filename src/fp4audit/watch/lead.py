"""Chooses one watcher among those of a folder: the oldest that still touches its file."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fp4audit.capture.processes import pid_is_alive

_WATCHERS = "watchers"
_BEAT_S, _SILENCE_S = 5, 60
# A host's containers share its name, but not its processes.
_NAMESPACE = os.path.realpath("/proc/self/ns/pid").partition(":")[2].strip("[]")
_HERE = f"{socket.gethostname()}.{_NAMESPACE}"


class Lead:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / _WATCHERS / f"{time.time_ns()}-{os.getpid()}-{_HERE}"
        self._has_left = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._touch()
        self._thread.start()

    def is_ours(self) -> bool:
        """The file system's own clock tells ages, so the nodes' need not agree."""
        try:
            now = _touched(self._own)
        except OSError:  # a full disk must not silence the only watcher
            return not has_watcher(self._folder)
        for file in _files(self._folder):
            if not _is_alive(file, now):
                file.unlink(missing_ok=True)
            elif file.name < self._own.name:
                return False
        return True

    def leave(self) -> None:
        self._has_left.set()
        self._thread.join(_BEAT_S)
        self._own.unlink(missing_ok=True)

    def _beat(self) -> None:
        while not self._has_left.wait(_BEAT_S):
            self._touch()

    def _touch(self) -> None:
        with suppress(OSError):
            self._own.parent.mkdir(exist_ok=True)
            self._own.touch()


def has_watcher(folder: Path) -> bool:
    return any(_is_alive(file, time.time()) for file in _files(folder))


def _files(folder: Path) -> Iterator[Path]:
    return (folder / _WATCHERS).glob("[0-9]*-[0-9]*-*")


def _is_alive(file: Path, now: float) -> bool:
    _, pid, place = file.name.split("-", 2)
    try:
        is_gone = place == _HERE and not pid_is_alive(int(pid))
        return not is_gone and now - _touched(file) < _SILENCE_S
    except (OSError, ValueError):
        return False


def _touched(file: Path) -> float:
    with file.open("rb") as opened:  # NFS may answer a plain `stat` from its cache
        return os.fstat(opened.fileno()).st_mtime
