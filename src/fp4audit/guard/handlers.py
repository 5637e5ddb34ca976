"""Answers each system call from the job's view of its files.

A handler returns the call's result, or None to let the kernel carry it out as it is.
"""

import ctypes
import errno
import os
import shlex
import socket
import stat
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fp4audit.guard import libc
from fp4audit.guard.call import Call
from fp4audit.guard.contents import Contents, Descriptor
from fp4audit.guard.libc import failure
from fp4audit.guard.listings import Listings
from fp4audit.guard.names import Names
from fp4audit.guard.orders import SENT, STARTED, Orders
from fp4audit.guard.private_file import PrivateFile
from fp4audit.guard.syscalls import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
)
from fp4audit.guard.uploads import changing_command
from fp4audit.guard.view import Place, View

Answer = int | Descriptor | None
Handler = Callable[[Call], Answer]
_CHANGING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_RENAME_NOREPLACE, _SA_RESTART = 1, 0x10000000
_LONGEST_SHEBANG = 256
# Of the changes to an old file's attributes, only the granting of these can matter to the job.
_NEEDED = stat.S_IXUSR | stat.S_IWUSR


class Handlers:
    def __init__(self, orders: Orders) -> None:
        self._view = View()
        self._names = Names(orders, self._view)
        self._contents = Contents(self._view, self._names)
        self._listings = Listings(self._view)
        self._remote = orders.remote
        self._programs: dict[str, str] = {}  # those that were not run

    def named(self, action: str) -> Handler:
        owners = (self, self._contents, self._listings)
        handler: Handler = next(getattr(o, action) for o in owners if hasattr(o, action))
        return handler

    def changes(self) -> dict[str, str]:
        return self._names.changes() | self._programs

    def open(self, call: Call) -> Answer:
        flags = call.flags & (os.O_PATH | os.O_NOFOLLOW) if call.flags & os.O_PATH else call.flags
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (is_new or flags & os.O_NOFOLLOW)
        is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        if flags & _CHANGING and not is_nameless:
            place = self._find(call, follow=follow)
        elif not (place := self._diverted(call, follow=follow)):  # type: ignore[assignment]
            return None
        if not place.is_diverted and self._names.areas.is_unprotected(place.slot):
            self._names.notice_alone_marker(call, place)
            return None
        if flags & os.O_CREAT and not place.status:
            try:
                return Descriptor(self._names.create(call, place, flags, call["mode"]), flags)
            except FileExistsError:  # another node was faster
                place = self._find(call, follow=follow)
        if is_new and place.status:
            raise failure(errno.EEXIST)
        if is_nameless:
            return Descriptor(os.open(_existing(place).location, flags, call["mode"]), flags)
        if self._names.areas.is_transport(place.slot) and not (
            place.is_diverted or flags & os.O_TRUNC
        ):
            return None
        if _existing(place).is_a(stat.S_IFREG) or (place.is_a(stat.S_IFDIR) and place.is_diverted):
            if place.is_a(stat.S_IFDIR) and flags & _CHANGING:
                raise failure(errno.EISDIR)
            return self._contents.open(call, place, call.flags if flags & os.O_PATH else flags)
        # Opening a pipe waits for its other end, so the job must do that itself.
        if place.is_diverted:
            call.repeat_with("path", os.fspath(place.location))
        return None

    def stat(self, call: Call) -> Answer:
        if place := self._diverted(call):
            result = ctypes.create_string_buffer(libc.STAT_BYTES)
            libc.syscall("newfstatat", AT_FDCWD, _path(place), result, _following(place))
            return _returned(call, result.raw)
        return None

    def statx(self, call: Call) -> Answer:
        if place := self._diverted(call):
            result = ctypes.create_string_buffer(libc.STATX_BYTES)
            libc.syscall("statx", AT_FDCWD, _path(place), _following(place), call["mask"], result)
            return _returned(call, result.raw)
        return None

    def statfs(self, call: Call) -> Answer:
        if place := self._diverted(call):
            result = ctypes.create_string_buffer(libc.STATFS_BYTES)
            folder = os.fspath(_existing(place).location) if place.is_a(stat.S_IFDIR) else None
            libc.syscall(
                "statfs", os.fsencode(self._view.real_folder(folder or place.folder)), result
            )
            return _returned(call, result.raw)
        return None

    def access(self, call: Call) -> Answer:
        if place := self._diverted(call):
            is_link = place.is_a(stat.S_IFLNK)
            return 0 if is_link else libc.syscall("faccessat", AT_FDCWD, _path(place), call["mode"])
        return None

    def readlink(self, call: Call) -> Answer:
        if not (place := self._diverted(call)):
            return None
        if not _existing(place).is_a(stat.S_IFLNK):
            raise failure(errno.EINVAL)
        call.write(call["buffer"], target := os.readlink(_path(place))[: call["size"]])
        return len(target)

    def get_attribute(self, call: Call) -> Answer:
        if place := self._diverted(call):
            raise failure(errno.ENODATA if place.status else errno.ENOENT)
        return None

    def list_attributes(self, call: Call) -> Answer:
        return 0 if (place := self._diverted(call)) and _existing(place) else None

    def chdir(self, call: Call) -> Answer:
        if place := self._diverted(call):
            call.repeat_with("path", os.fsdecode(_path(place)))
        return None

    def getcwd(self, call: Call) -> Answer:
        if (seen := self._view.working_folder(call.link_to(AT_FDCWD))) is None:
            return None
        if len(text := os.fsencode(seen) + b"\0") > call["length"]:
            raise failure(errno.ERANGE)
        call.write(call["buffer"], text)
        return len(text)

    def execute(self, call: Call) -> Answer:
        if (program := os.path.basename(path := call.text("path"))) in self._remote["launchers"]:
            _existing(self._find(call))  # a search of PATH goes on
            self._programs[program] = STARTED
            raise failure(errno.EPERM)
        if program in self._remote["storage_clients"] and (
            command := changing_command(list(call.texts("words")), self._remote)
        ):
            call.repeat_with("path", self._script(_existing(self._find(call)), "exit 0"))
            self._programs[f"{program} {command}"] = SENT
        elif place := self._diverted(call):
            call.repeat_with("path", self._executable(_existing(place), path))
        return None

    def mkdir(self, call: Call) -> Answer:
        return self._add(call, stat.S_IFDIR, partial(os.mkdir, mode=call["mode"]))

    def symlink(self, call: Call) -> Answer:
        return self._add(call, stat.S_IFLNK, partial(os.symlink, call.text("target")))

    def mknod(self, call: Call) -> Answer:
        mode, device = call["mode"], call["device"]
        if stat.S_IFMT(mode) in (0, stat.S_IFREG):
            flags = os.O_CREAT | os.O_EXCL
            if (place := self._find(call, follow=False)).status:
                raise failure(errno.EEXIST)
            os.close(self._names.create(call, place, flags, stat.S_IMODE(mode)))
            return 0
        return self._add(call, stat.S_IFMT(mode), lambda path: os.mknod(path, mode, device))

    def bind(self, call: Call) -> Answer:
        """A socket holds no data, so it is always real, and removed afterwards."""
        address = call.read(call["buffer"], min(call["size"], 128))
        path = address[2:].partition(b"\0")[0]
        if path and address[:2] == struct.pack("H", socket.AF_UNIX):
            place = self._resolve(call, AT_FDCWD, os.fsdecode(path), follow=False)
            if not (place.is_diverted or place.status):
                self._names.expect_socket(call, place)
        return None

    def link(self, call: Call) -> Answer:
        source = self._find(call, follow=bool(call.flags & AT_SYMLINK_FOLLOW))
        self._names.link(call, _existing(source), self._find(call, "new_", follow=False))
        return 0

    def rename(self, call: Call) -> Answer:
        source, target = self._find(call, follow=False), self._find(call, "new_", follow=False)
        if call.flags & ~_RENAME_NOREPLACE:  # as on NFS
            raise failure(errno.EINVAL)
        if _existing(source) and call.flags and target.status:
            raise failure(errno.EEXIST)
        self._names.rename(call, source, target)
        return 0

    def remove(self, call: Call) -> Answer:
        place = _existing(self._find(call, follow=False))
        if place.is_a(stat.S_IFDIR) != bool(call.flags & AT_REMOVEDIR):
            raise failure(errno.ENOTDIR if call.flags & AT_REMOVEDIR else errno.EISDIR)
        self._names.remove(place)
        return 0

    def truncate(self, call: Call) -> Answer:
        self._contents.truncate(_existing(self._find(call)), call["length"])
        return 0

    def chmod(self, call: Call) -> Answer:
        place, mode = _existing(self._find(call)), call["mode"]
        if self._names.is_own(place):
            os.chmod(place.location, mode)
        elif place.is_a(stat.S_IFREG) and mode & ~os.stat(place.location).st_mode & _NEEDED:
            os.chmod(self._names.copy(os.fspath(place.location)), mode)
        return 0

    def set_times(self, call: Call) -> Answer:
        if self._names.claim(place := _existing(self._find(call))):
            times = call.read(call["buffer"], 32) if call["buffer"] else None
            libc.syscall("utimensat", AT_FDCWD, _path(place), times, _following(place))
        return 0

    def set_attribute(self, call: Call) -> Answer:
        place = _existing(self._find(call))
        return None if self._names.claim(place) and not place.is_diverted else 0

    def set_handler(self, call: Call) -> Answer:
        """A signal may interrupt a call that waits for us, which no caller of `stat` expects.

        Only this signal comes unasked, whenever a child exits. The kernel now repeats the call.
        """
        if call["buffer"]:
            (flags,) = struct.unpack("L", call.read(call["buffer"] + 8, 8))
            call.write(call["buffer"] + 8, struct.pack("L", flags | _SA_RESTART))
        return None

    def _add(self, call: Call, kind: int, create: Callable[[str], None]) -> Answer:
        place = self._find(call, follow=False)
        if not place.is_diverted and self._names.areas.is_unprotected(place.slot):
            return None
        self._names.add(call, place, kind, create)
        return 0

    def _executable(self, place: Place, path: str) -> str:
        """A path at which the kernel finds the program. A script must keep its own name."""
        where = place.location
        if not (place.is_a(stat.S_IFREG) and os.access(where, os.X_OK)):
            raise failure(errno.EACCES)
        readable = where.open(os.O_RDONLY) if isinstance(where, PrivateFile) else where
        with open(readable, "rb") as file:
            first_line = os.fsdecode(file.readline(_LONGEST_SHEBANG))
        if not first_line.startswith("#!"):
            return os.fspath(where)
        command = shlex.join([*first_line[2:].strip().split(maxsplit=1), path])
        return self._script(place, f'exec {command} "$@"')

    def _script(self, place: Place, line: str) -> str:
        """The path of a new shell script that stands in for a program."""
        script = Path(f"{self._names.stand_in(place)}.sh")  # its own name would be judged again
        script.write_bytes(os.fsencode(f"#!/bin/sh\n{line}\n"))
        script.chmod(0o700)
        return str(script)

    def _diverted(self, call: Call, *, follow: bool | None = None) -> Place | None:
        """Where a path leads, if that is not where the kernel would look. This must be fast."""
        if not self._view.names:
            return None
        try:
            path = call.text("path")
        except OSError:  # the kernel will say what is wrong with it
            return None
        if self._view.names.isdisjoint(path.split("/")):
            return None
        place = self._resolve(call, call.get("dirfd", AT_FDCWD), path, follow=follow)
        return place if place.is_diverted else None

    def _find(self, call: Call, which: str = "", *, follow: bool | None = None) -> Place:
        """Where a call's path leads. Without one, the call is about the descriptor itself."""
        descriptor = call.get(f"{which}dirfd", AT_FDCWD)
        path = call.text(f"{which}path") if call.get(f"{which}path", 0) else None
        if path is None or (not path and call.flags & AT_EMPTY_PATH):
            return self._view.opened(call.link_to(descriptor))
        return self._resolve(call, descriptor, path, follow=follow)

    def _resolve(self, call: Call, descriptor: int, path: str, *, follow: bool | None) -> Place:
        if not path:
            raise failure(errno.ENOENT)
        follow = not call.flags & AT_SYMLINK_NOFOLLOW if follow is None else follow
        start = "/" if path.startswith("/") else os.readlink(call.link_to(descriptor))
        place = self._view.find(start, path, call.proc, follow=follow or path.endswith(("/", "/.")))
        if path.endswith("/") and place.status and not place.is_a(stat.S_IFDIR):
            raise failure(errno.ENOTDIR)
        return place


def _existing(place: Place) -> Place:
    if place.status is None:
        raise failure(errno.ENOENT)
    return place


def _path(place: Place) -> bytes:
    return os.fsencode(_existing(place).location)


def _following(place: Place) -> int:
    return AT_SYMLINK_NOFOLLOW if place.is_a(stat.S_IFLNK) else 0


def _returned(call: Call, result: bytes) -> int:
    call.write(call["buffer"], result)
    return 0
