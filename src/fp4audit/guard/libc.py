"""The calls that Python's os module lacks."""

import ctypes
import os
import struct

from fp4audit.guard.syscalls import AT_FDCWD, AT_SYMLINK_NOFOLLOW, MACHINE, SYSCALLS

STAT_BYTES = 144 if MACHINE == "x86_64" else 128
STATX_BYTES, STATFS_BYTES = 256, 120
_STATX_INO, _STATX_BTIME = 0x100, 0x800

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = _libc.ptrace.restype = ctypes.c_long


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_libc, function)(*words))) == -1:
        raise failure(ctypes.get_errno())
    return result


def syscall(name: str, *arguments: object) -> int:
    return call("syscall", SYSCALLS[name].number, *arguments)


def identity(path: str) -> str | None:
    """What tells a file from any other that may take its name. Inode numbers alone are reused."""
    found = ctypes.create_string_buffer(STATX_BYTES)
    wanted = _STATX_INO | _STATX_BTIME
    try:
        syscall("statx", AT_FDCWD, os.fsencode(path), AT_SYMLINK_NOFOLLOW, wanted, found)
    except OSError:
        return None
    known, inode, born_s, born_ns = struct.unpack_from("I28xQ40xqI", found)
    return f"{inode}-{born_s}.{born_ns}" if known & _STATX_BTIME else str(inode)
