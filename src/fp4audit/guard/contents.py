"""Opens files for the job, so that no write reaches an old one.

A large old file that is opened for updating is usually a data set which is only read. The job
borrows it read-only, and gets a copy of its own at the first write.
"""

import errno
import fcntl
import mmap
import os
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fp4audit.guard.call import Call
from fp4audit.guard.libc import failure
from fp4audit.guard.names import Names
from fp4audit.guard.private_file import PrivateFile
from fp4audit.guard.syscalls import WATCHED_DESCRIPTORS
from fp4audit.guard.view import Location, Place, View

# Copied at once: any file of the first size, and others until they add up to the second.
_SMALL_BYTES, _BUDGET_BYTES = 1 << 16, 1 << 24
# SQLite refuses to write once its file has been swapped. A larger one is taken for a data set.
_DATABASE_BYTES, _DATABASE_START = 1 << 30, b"SQLite format 3"
_MAP_TYPE, _MAP_NORESERVE = 0xF, 0x4000
_LOCKS = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
_DUPLICATING = {fcntl.F_DUPFD: 0, fcntl.F_DUPFD_CLOEXEC: os.O_CLOEXEC}
# Python keeps a duplicate for each map, and a data set may have thousands.
_FIRST_FOR_DUPLICATES = WATCHED_DESCRIPTORS[len(WATCHED_DESCRIPTORS) // 2]
# In /proc/PID/pagemap: a page is present or swapped out, and it is the file's own.
_PAGE_IS_HELD, _PAGE_IS_FILES = 3 << 62, 1 << 61


class Descriptor(NamedTuple):
    """An answer that gives the caller one of our descriptors."""

    own: int
    flags: int
    number: int | None = None


class Contents:
    def __init__(self, view: View, names: Names) -> None:
        self._view, self._names = view, names
        self._lent: dict[tuple[int, int], str] = {}  # by device and inode
        self._copied_bytes = 0

    def open(self, call: Call, place: Place, flags: int) -> Descriptor:
        """Open a regular file that exists, or a folder for reading."""
        where = place.location
        if flags & (os.O_ACCMODE | os.O_TRUNC) and not self._names.claim(place):
            original = _writable(place)
            status = os.stat(original)
            is_blind = flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY
            if not (flags & os.O_TRUNC or is_blind or self._is_copied_at_once(original)):
                self._lent[status.st_dev, status.st_ino] = original
                borrowed = _open(original, flags & ~os.O_ACCMODE)
                return Descriptor(borrowed, flags, _watched_number(call))
            where = self._names.copy(original)
        return Descriptor(_open(where, flags), flags)

    def truncate(self, place: Place, length: int) -> None:
        if place.is_a(stat.S_IFDIR):
            raise failure(errno.EISDIR)
        where = place.location if self._names.claim(place) else self._names.copy(_writable(place))
        with open(_open(where, os.O_WRONLY | (0 if length else os.O_TRUNC)), "wb") as file:
            file.truncate(length)

    def write(self, call: Call) -> None:
        """Before a write to a borrowed file, put the job's copy behind the descriptor."""
        if (original := self._borrowed(call)) is None:
            return
        copy = self._copy(original)
        for number in {call["fd"], *WATCHED_DESCRIPTORS}:
            if self._borrowed(call, number) == original:
                position, flags = call.state_of(number)
                with open(copy.open(flags | os.O_RDWR), "rb", buffering=0) as file:
                    file.seek(position)
                    call.swap(number, file.fileno())

    def lend_again(self, call: Call, flags: int = 0) -> Descriptor | None:
        """Answer `dup` with a descriptor whose writes are seen too, while there are enough."""
        original, number = self._borrowed(call), _watched_number(call)
        if original is None or number is None or number < _FIRST_FOR_DUPLICATES:
            return None
        position, own_flags = call.state_of(call["fd"])
        borrowed = os.open(call.link_to(call["fd"]), own_flags)
        os.lseek(borrowed, position, os.SEEK_SET)
        return Descriptor(borrowed, flags, number)

    def duplicate(self, call: Call) -> None:
        """The filter cannot watch the new number. `touch` only moves a file to standard input."""
        if call["new_fd"] != 0:
            self.write(call)

    def fcntl(self, call: Call) -> int | Descriptor | None:
        if (original := self._borrowed(call)) is None:
            return None
        if call["command"] == fcntl.F_GETFL:
            return call.state_of(call["fd"])[1] & ~os.O_CLOEXEC | os.O_RDWR
        if call["command"] in _DUPLICATING:
            return self.lend_again(call, _DUPLICATING[call["command"]])
        if call["command"] in _LOCKS:
            (kind,) = struct.unpack("h", call.read(call["buffer"], 2))
            if kind == fcntl.F_WRLCK or original in self._view.copies:
                self.write(call)
        return None

    def map(self, call: Call) -> None:
        """Map a borrowed file privately. Without NORESERVE it would have to fit in memory."""
        if (original := self._borrowed(call)) in self._view.copies:
            self.write(call)
        elif original:
            call.repeat_with("flags", call.flags & ~_MAP_TYPE | mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def flush_map(self, call: Call) -> None:
        """Write the changed pages of such a map to the job's copy, for it to read back."""
        for line in Path(call.proc, "maps").read_bytes().splitlines() if self._lent else ():
            span, access, offset, _, _, *name = os.fsdecode(line).split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            first, last = max(start, call["address"]), min(end, call["address"] + call["length"])
            if access == "rw-p" and first < last and "".join(name) in self._lent.values():
                self._save_pages(call, name[0], range(first, last), int(offset, 16) - start)

    def _save_pages(self, call: Call, original: str, addresses: range, to_offset: int) -> None:
        size = os.stat(original).st_size
        with Path(call.proc, "pagemap").open("rb") as pagemap:
            pagemap.seek(addresses.start // mmap.PAGESIZE * 8)
            for address in addresses[:: mmap.PAGESIZE]:
                (page,) = struct.unpack("Q", pagemap.read(8))
                if page & _PAGE_IS_HELD and not page & _PAGE_IS_FILES:
                    with open(self._copy(original).open(os.O_WRONLY), "wb") as copy:
                        offset = copy.seek(address + to_offset)
                        copy.write(call.read(address, min(mmap.PAGESIZE, size - offset)))

    def _borrowed(self, call: Call, number: int | None = None) -> str | None:
        if not self._lent:
            return None
        try:
            status = os.stat(call.link_to(number or call["fd"]))
        except FileNotFoundError:
            return None
        return self._lent.get((status.st_dev, status.st_ino))

    def _copy(self, original: str) -> PrivateFile:
        return self._view.copies.get(original) or self._names.copy(original)

    def _is_copied_at_once(self, original: str) -> bool:
        size = os.stat(original).st_size
        if _SMALL_BYTES < size <= _DATABASE_BYTES and _is_database(original):
            return True
        if _SMALL_BYTES < size <= _BUDGET_BYTES - self._copied_bytes:
            self._copied_bytes += size
            return True
        return size <= _SMALL_BYTES


def _writable(place: Place) -> str:
    """The path of an old file, which must fail the job just where the real launch would."""
    if not os.access(place.location, os.W_OK):
        raise failure(errno.EACCES)
    return os.fspath(place.location)


def _is_database(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_DATABASE_START)) == _DATABASE_START
    return False


def _open(location: Location, flags: int) -> int:
    # The kernel hands over no O_PATH descriptor.
    flags &= ~(os.O_CREAT | os.O_PATH)
    return location.open(flags) if isinstance(location, PrivateFile) else os.open(location, flags)


def _watched_number(call: Call) -> int | None:
    """A free one, unless the caller has so many files open that another thread might take it."""
    taken = set(map(int, os.listdir(f"{call.proc}/fd")))
    free = (number for number in reversed(WATCHED_DESCRIPTORS) if number not in taken)
    return next(free, None) if len(taken) < WATCHED_DESCRIPTORS.start else None
