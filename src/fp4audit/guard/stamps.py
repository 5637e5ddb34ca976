"""Tells when another job has written into a file of this job's, which then has to stay.

As the job closes a new file, its size and time go into its mark. If the job changes it again, on
any node, the stamp is void. So a file that differs from a valid stamp is somebody else's work.
"""

import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

from fp4audit.guard import libc

_IN_CLOSE_WRITE, _IN_ONESHOT = 0x8, 0x80000000
_EVENT = struct.Struct("iIII")
_VOID = b"void\n"


class Stamps:
    def __init__(self) -> None:
        self._open: dict[int, tuple[str, str]] = {}  # a path and its mark, by their watch
        self._events = -1
        with suppress(OSError):  # a user has only so many, and the job matters more
            self._events = libc.call("inotify_init1", os.O_CLOEXEC)
            threading.Thread(target=self._stamp_closed_files, daemon=True).start()

    def stamp_once_closed(self, path: str, mark: str) -> None:
        wanted = _IN_CLOSE_WRITE | _IN_ONESHOT
        with suppress(OSError):
            watch = libc.call("inotify_add_watch", self._events, os.fsencode(path), wanted)
            self._open[watch] = path, mark

    def _stamp_closed_files(self) -> None:
        while True:
            watch, happened, _, _ = _EVENT.unpack(os.read(self._events, _EVENT.size))
            if (file := self._open.pop(watch, None)) and happened & _IN_CLOSE_WRITE:
                with suppress(OSError):
                    _append(file[1], _stamp(os.lstat(file[0])))


def void_stamp(mark: str) -> None:
    with suppress(OSError):
        _append(mark, _VOID)


def is_anothers(path: str, mark: str) -> bool:
    with suppress(OSError):
        # A file that is quickly made anew may get a late stamp of its forerunner's before its own.
        stamps = Path(mark).read_bytes()
        is_valid = stamps.endswith(b"\n") and _VOID not in stamps
        return is_valid and not stamps.endswith(_stamp(os.lstat(path)))
    return False


def _stamp(status: os.stat_result) -> bytes:
    return b"%d %d\n" % (status.st_size, status.st_mtime_ns)


def _append(mark: str, line: bytes) -> None:
    with open(os.open(mark, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(line)
