"""Installs the filter, and exchanges calls and answers with the kernel."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress

from fp4audit.guard import libc
from fp4audit.guard.syscalls import AT_LEAST, EQUALS, FIRST_UNKNOWN, MACHINE, SECCOMP, SYSCALLS

_LOAD, _RETURN = 0x20, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
# Without the first, kernels before 5.16 slow a filtered process down against Spectre.
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = _AT_THIS_NUMBER = _WAKE_ON_SAME_CPU = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QI4xi12x6q"), struct.Struct("QqiI")

_Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, value


def install_filter() -> int:
    """Filter this process and all that it starts. Returns the descriptor that receives calls."""
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in _program())
    kept = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(kept))
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _SPEC_ALLOW | _NEW_LISTENER
    with suppress(OSError):  # before Linux 5.19
        return libc.call("syscall", SECCOMP, _SET_MODE_FILTER, flags | _WAIT_KILLABLE, program)
    return libc.call("syscall", SECCOMP, _SET_MODE_FILTER, flags, program)


def _program() -> list[_Instruction]:
    allow, unknown = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    code = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (EQUALS, 1, 0, _ARCHITECTURES[MACHINE]), unknown]
    code += [(_LOAD, 0, 0, _NUMBER_AT), (AT_LEAST, 0, 1, FIRST_UNKNOWN), unknown]
    for syscall in SYSCALLS.values():
        if syscall.number is None:
            continue
        body = []
        for argument, comparison, value, holds in syscall.only_if:
            offset = _ARGUMENTS_AT + 8 * syscall.arguments.split().index(argument)
            body += [(_LOAD, 0, 0, offset), (comparison, int(holds), int(not holds), value), allow]
        action = _NOTIFY if isinstance(syscall.action, str) else _FAIL | syscall.action
        body.append((_RETURN, 0, 0, action))
        code += [(EQUALS, 0, len(body), syscall.number), *body]
    return [*code, allow]


class Listener:
    """Each method raises FileNotFoundError if the caller no longer waits for its answer."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(descriptor, _SET_FLAGS, _WAKE_ON_SAME_CPU)

    def receive(self) -> tuple[int, ...]:
        """Wait for a call: its id, its thread, its number and its six arguments."""
        empty = bytes(_NOTIFICATION.size)
        return _NOTIFICATION.unpack(fcntl.ioctl(self._descriptor, _RECEIVE, empty))

    def let_through(self, call_id: int) -> None:
        fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))

    def answer(self, call_id: int, result: int) -> None:
        """End a call with this result, which is minus the error's number if it failed."""
        fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(call_id, result, min(result, 0), 0))

    def hand_over(self, call_id: int, descriptor: int, flags: int, number: int | None) -> int:
        """Give the caller a descriptor, under `number` or else its lowest free one."""
        placing = 0 if number is None else _AT_THIS_NUMBER
        fields = (call_id, placing, descriptor, number or 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self._descriptor, _ADD_FD, bytearray(struct.pack("Q4I", *fields))))
