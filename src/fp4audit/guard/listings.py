"""Lists a folder as the job sees it."""

import errno
import os
import struct
from collections import deque

from fp4audit.guard.call import Call
from fp4audit.guard.journal import MARKS
from fp4audit.guard.libc import failure
from fp4audit.guard.view import View

_HEAD = struct.Struct("QqHB")
_FIRST_POSITION = 1 << 30


class Listings:
    """A listing under way is known by the position that its descriptor was given."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._unread: dict[tuple[str, int], deque[tuple[str, int]]] = {}

    def list_folder(self, call: Call) -> int | None:
        try:
            folder = os.readlink(call.link_to(call["fd"]))
        except FileNotFoundError:
            return None
        differs = self._view.differs_in(folder) or os.path.exists(os.path.join(folder, MARKS))
        if not (differs or self._unread):
            return None
        position, _ = call.state_of(call["fd"])
        if differs and not position:
            position = self._begin(call, folder)
        if (unread := self._unread.get((folder, position))) is None:
            return None
        records = bytearray()
        while (
            unread and len(records) + len(record := _record(*unread[0], position)) <= call["size"]
        ):
            records += record
            unread.popleft()
        if unread and not records:
            raise failure(errno.EINVAL)
        call.write(call["buffer"], bytes(records))
        return len(records)

    def _begin(self, call: Call, folder: str) -> int:
        position = _FIRST_POSITION + len(self._unread)
        moved = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.lseek(moved, position, os.SEEK_SET)
            call.swap(call["fd"], moved)
        finally:
            os.close(moved)
        self._unread[folder, position] = deque(self._view.listing(folder).items())
        return position


def _record(name: str, kind: int, position: int) -> bytes:
    """A struct linux_dirent64. Its inode is any but 0, which would hide it."""
    encoded = os.fsencode(name)
    length = (_HEAD.size + len(encoded) + 8) // 8 * 8
    return (_HEAD.pack(1, position, length, kind >> 12) + encoded).ljust(length, b"\0")
