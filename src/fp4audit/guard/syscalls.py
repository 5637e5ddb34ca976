"""The system calls that can reach a file, with their numbers on x86-64 and aarch64."""

import errno
import mmap
import os
import platform
import signal
from typing import NamedTuple

MACHINES = ("x86_64", "aarch64")
MACHINE = platform.machine()
# Calls that are newer than this table may change files, so the job is told that they do not exist.
FIRST_UNKNOWN = 470

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR = -100, 0x100, 0x200
AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x400, 0x1000
# A filter can tell descriptors only by their numbers, so those whose writes matter get these.
WATCHED_DESCRIPTORS = range(896, 1024)
# As BPF encodes them.
EQUALS, AT_LEAST, HAS_BITS = 0x15, 0x35, 0x45


class Condition(NamedTuple):
    argument: str
    comparison: int
    value: int
    holds: bool = True


class Syscall(NamedTuple):
    """One call. `action` names its handler, or is the error with which it always fails."""

    x86_64: int | None
    aarch64: int | None
    action: str | int
    arguments: str = ""
    flags: int = 0  # what a call without that argument implies
    only_if: tuple[Condition, ...] = ()

    @property
    def number(self) -> int | None:
        return self.x86_64 if MACHINE == "x86_64" else self.aarch64


_NOFOLLOW = AT_SYMLINK_NOFOLLOW
_HAS_PATH = (Condition("flags", HAS_BITS, AT_EMPTY_PATH, holds=False),)
_WATCHED = (
    Condition("fd", AT_LEAST, WATCHED_DESCRIPTORS.start),
    Condition("fd", AT_LEAST, WATCHED_DESCRIPTORS.stop, holds=False),
)
_WRITES_THROUGH = (
    Condition("protection", HAS_BITS, mmap.PROT_WRITE),
    Condition("flags", HAS_BITS, mmap.MAP_SHARED),
    Condition("flags", HAS_BITS, mmap.MAP_ANONYMOUS, holds=False),
)
_OF_CHILDREN = (Condition("signal", EQUALS, signal.SIGCHLD),)

SYSCALLS = {
    "openat": Syscall(257, 56, "open", "dirfd path flags mode"),
    "open": Syscall(2, None, "open", "path flags mode"),
    "creat": Syscall(85, None, "open", "path mode", os.O_CREAT | os.O_WRONLY | os.O_TRUNC),
    # These change nothing, but must agree with what the job believes it has changed.
    "newfstatat": Syscall(262, 79, "stat", "dirfd path buffer flags", only_if=_HAS_PATH),
    "stat": Syscall(4, None, "stat", "path buffer"),
    "lstat": Syscall(6, None, "stat", "path buffer", _NOFOLLOW),
    "statx": Syscall(332, 291, "statx", "dirfd path flags mask buffer", only_if=_HAS_PATH),
    "statfs": Syscall(137, 43, "statfs", "path buffer"),
    "access": Syscall(21, None, "access", "path mode"),
    "faccessat": Syscall(269, 48, "access", "dirfd path mode"),
    "faccessat2": Syscall(439, 439, "access", "dirfd path mode flags"),
    "readlink": Syscall(89, None, "readlink", "path buffer size", _NOFOLLOW),
    "readlinkat": Syscall(267, 78, "readlink", "dirfd path buffer size", _NOFOLLOW),
    "getxattr": Syscall(191, 8, "get_attribute", "path"),
    "lgetxattr": Syscall(192, 9, "get_attribute", "path", _NOFOLLOW),
    "listxattr": Syscall(194, 11, "list_attributes", "path"),
    "llistxattr": Syscall(195, 12, "list_attributes", "path", _NOFOLLOW),
    "getdents64": Syscall(217, 61, "list_folder", "fd buffer size"),
    "chdir": Syscall(80, 49, "chdir", "path"),
    "getcwd": Syscall(79, 17, "getcwd", "buffer length"),
    "execve": Syscall(59, 221, "execute", "path words"),
    "execveat": Syscall(322, 281, "execute", "dirfd path words _ flags", only_if=_HAS_PATH),
    # Names.
    "mkdir": Syscall(83, None, "mkdir", "path mode"),
    "mkdirat": Syscall(258, 34, "mkdir", "dirfd path mode"),
    "mknod": Syscall(133, None, "mknod", "path mode device"),
    "mknodat": Syscall(259, 33, "mknod", "dirfd path mode device"),
    "bind": Syscall(49, 200, "bind", "_ buffer size"),
    "symlink": Syscall(88, None, "symlink", "target path"),
    "symlinkat": Syscall(266, 36, "symlink", "target dirfd path"),
    "link": Syscall(86, None, "link", "path new_path"),
    "linkat": Syscall(265, 37, "link", "dirfd path new_dirfd new_path flags"),
    "rename": Syscall(82, None, "rename", "path new_path"),
    "renameat": Syscall(264, 38, "rename", "dirfd path new_dirfd new_path"),
    "renameat2": Syscall(316, 276, "rename", "dirfd path new_dirfd new_path flags"),
    "unlink": Syscall(87, None, "remove", "path"),
    "rmdir": Syscall(84, None, "remove", "path", AT_REMOVEDIR),
    "unlinkat": Syscall(263, 35, "remove", "dirfd path flags"),
    # Attributes. Without a path, they are those of `dirfd`.
    "chmod": Syscall(90, None, "chmod", "path mode"),
    "fchmod": Syscall(91, 52, "chmod", "dirfd mode"),
    "fchmodat": Syscall(268, 53, "chmod", "dirfd path mode"),
    "utimensat": Syscall(280, 88, "set_times", "dirfd path buffer flags"),
    "utime": Syscall(132, None, "set_attribute", "path"),
    "utimes": Syscall(235, None, "set_attribute", "path"),
    "futimesat": Syscall(261, None, "set_attribute", "dirfd path"),
    "chown": Syscall(92, None, "set_attribute", "path"),
    "lchown": Syscall(94, None, "set_attribute", "path", _NOFOLLOW),
    "fchown": Syscall(93, 55, "set_attribute", "dirfd"),
    "fchownat": Syscall(260, 54, "set_attribute", "dirfd path _ _ flags"),
    "setxattr": Syscall(188, 5, "set_attribute", "path"),
    "lsetxattr": Syscall(189, 6, "set_attribute", "path", _NOFOLLOW),
    "fsetxattr": Syscall(190, 7, "set_attribute", "dirfd"),
    "removexattr": Syscall(197, 14, "set_attribute", "path"),
    "lremovexattr": Syscall(198, 15, "set_attribute", "path", _NOFOLLOW),
    "fremovexattr": Syscall(199, 16, "set_attribute", "dirfd"),
    # Contents.
    "truncate": Syscall(76, 45, "truncate", "path length"),
    "ftruncate": Syscall(77, 46, "write", "fd", only_if=_WATCHED),
    "fallocate": Syscall(285, 47, "write", "fd", only_if=_WATCHED),
    "write": Syscall(1, 64, "write", "fd", only_if=_WATCHED),
    "writev": Syscall(20, 66, "write", "fd", only_if=_WATCHED),
    "pwrite64": Syscall(18, 68, "write", "fd", only_if=_WATCHED),
    "pwritev": Syscall(296, 70, "write", "fd", only_if=_WATCHED),
    "pwritev2": Syscall(328, 287, "write", "fd", only_if=_WATCHED),
    "sendfile": Syscall(40, 71, "write", "fd", only_if=_WATCHED),
    "splice": Syscall(275, 76, "write", "_ _ fd", only_if=_WATCHED),
    "copy_file_range": Syscall(326, 285, "write", "_ _ fd", only_if=_WATCHED),
    "dup": Syscall(32, 23, "lend_again", "fd", only_if=_WATCHED),
    "dup2": Syscall(33, None, "duplicate", "fd new_fd", only_if=_WATCHED),
    "dup3": Syscall(292, 24, "duplicate", "fd new_fd", only_if=_WATCHED),
    "fcntl": Syscall(72, 25, "fcntl", "fd command buffer", only_if=_WATCHED),
    "mmap": Syscall(9, 222, "map", "_ _ protection flags fd", only_if=_WRITES_THROUGH),
    "msync": Syscall(26, 227, "flush_map", "address length"),
    "rt_sigaction": Syscall(13, 134, "set_handler", "signal buffer", only_if=_OF_CHILDREN),
    # Libraries fall back on the calls above, as they do on older kernels.
    "getdents": Syscall(78, None, errno.ENOSYS),
    "io_uring_setup": Syscall(425, 425, errno.ENOSYS),
    "openat2": Syscall(437, 437, errno.ENOSYS),
    "fchmodat2": Syscall(452, 452, errno.ENOSYS),
    "setxattrat": Syscall(463, 463, errno.ENOSYS),
    "removexattrat": Syscall(466, 466, errno.ENOSYS),
    "file_setattr": Syscall(469, 469, errno.ENOSYS),
    # A path must mean the same to the job as to its supervisor.
    "mount": Syscall(165, 40, errno.EPERM),
    "umount2": Syscall(166, 39, errno.EPERM),
    "move_mount": Syscall(429, 429, errno.EPERM),
    "chroot": Syscall(161, 51, errno.EPERM),
    "pivot_root": Syscall(155, 41, errno.EPERM),
    "setns": Syscall(308, 268, errno.EPERM),
    "open_by_handle_at": Syscall(304, 265, errno.EPERM),
}
SECCOMP = Syscall(317, 277, "").number
