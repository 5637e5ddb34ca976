"""One system call that waits for its answer, and the thread that made it."""

import ctypes
import errno
import itertools
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fp4audit.guard import libc
from fp4audit.guard.seccomp import Listener
from fp4audit.guard.syscalls import AT_FDCWD, MACHINE, Syscall

_LONGEST_PATH = 4096
# The other arguments are C ints, above which a register may hold anything.
_WIDE = {"path", "new_path", "target", "buffer", "address", "length", "words"}
# Where the six arguments and the stack pointer lie among a thread's registers, and their count.
_REGISTERS = {"x86_64": ((14, 13, 12, 7, 9, 8), 19, 27), "aarch64": ((0, 1, 2, 3, 4, 5), 31, 34)}
_DETACH, _GET_SIGNAL, _GET_REGISTERS, _SET_REGISTERS = 17, 0x4202, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _STOPPED_BY_TRACER, _GENERAL_REGISTERS = 0x4206, 0x4207, 128, 1
_RESTART = 513  # an error that the kernel turns into a repetition of the call
_BELOW_STACK = 512  # clear of x86-64's red zone
_STOP_WAIT_S = 5


class Call:
    def __init__(
        self, listener: Listener, syscall: Syscall, call_id: int, thread: int, values: list[int]
    ) -> None:
        self.id, self.thread, self.proc = call_id, thread, f"/proc/{thread}"
        self._listener, self._names, self._values = listener, syscall.arguments.split(), values
        self.flags = self.get("flags", syscall.flags)

    def __getitem__(self, argument: str) -> int:
        value = self._values[self._names.index(argument)]
        return value if argument in _WIDE else ctypes.c_int(value).value

    def get(self, argument: str, default: int) -> int:
        return self[argument] if argument in self._names else default

    def text(self, argument: str) -> str:
        """The string that an argument points to."""
        text, end, _ = self.read(self[argument], _LONGEST_PATH).partition(b"\0")
        if not end:
            raise libc.failure(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def texts(self, argument: str) -> Iterator[str]:
        """The strings of the array that an argument points to. Very long ones are cut."""
        for place in itertools.count(self[argument], 8):
            if not (address := struct.unpack("P", self.read(place, 8))[0]):
                return
            yield os.fsdecode(self.read(address, _LONGEST_PATH).partition(b"\0")[0])

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"{self.proc}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        with Path(self.proc, "mem").open("r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def link_to(self, descriptor: int) -> str:
        """The link under /proc that leads to an open file, or to the working folder."""
        return f"{self.proc}/cwd" if descriptor == AT_FDCWD else f"{self.proc}/fd/{descriptor}"

    def state_of(self, descriptor: int) -> tuple[int, int]:
        """An open file's position and flags."""
        words = Path(self.proc, "fdinfo", str(descriptor)).read_bytes().split()
        return int(words[1]), int(words[3], 8)

    def swap(self, number: int, descriptor: int) -> None:
        """Put another open file behind one of the caller's descriptors."""
        self._listener.hand_over(self.id, descriptor, self.state_of(number)[1], number)

    @property
    def umask(self) -> int:
        return int(_status(self.thread, b"Umask"), 8)

    @property
    def environment(self) -> dict[str, str]:
        """As it was when the process started."""
        entries = os.fsdecode(Path(self.proc, "environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)

    @property
    def lineage(self) -> list[int]:
        """The calling process and its ancestors within the job."""
        found = [int(_status(self.thread, b"Tgid"))]
        with suppress(OSError):
            while (parent := int(_status(found[-1], b"PPid"))) not in (0, os.getpid()):
                found.append(parent)
        return found

    def repeat_with(self, argument: str, value: int | str) -> None:
        """Have the call made again with another argument, which seccomp alone cannot do."""
        libc.call("ptrace", _SEIZE, self.thread, 0, 0)
        libc.call("ptrace", _INTERRUPT, self.thread, 0, 0)
        with suppress(FileNotFoundError):
            self._listener.answer(self.id, -_RESTART)
        places, stack_pointer, count = _REGISTERS[MACHINE]
        registers = (ctypes.c_long * count)()
        vector = (ctypes.c_long * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        pending_signal = self._wait_for_stop()
        try:
            libc.call("ptrace", _GET_REGISTERS, self.thread, _GENERAL_REGISTERS, vector)
            # Otherwise a signal took it out of the call first.
            if [registers[place] for place in places] == self._values:
                if isinstance(value, str):
                    text = os.fsencode(value) + b"\0"
                    value = registers[stack_pointer] - _BELOW_STACK - len(text)
                    self.write(value, text)
                registers[places[self._names.index(argument)]] = value
                libc.call("ptrace", _SET_REGISTERS, self.thread, _GENERAL_REGISTERS, vector)
        finally:
            libc.call("ptrace", _DETACH, self.thread, 0, pending_signal)

    def _wait_for_stop(self) -> int:
        """Returns the signal that the thread was about to get, if any."""
        information, deadline = ctypes.create_string_buffer(128), time.monotonic() + _STOP_WAIT_S
        while time.monotonic() < deadline:
            with suppress(ProcessLookupError):
                libc.call("ptrace", _GET_SIGNAL, self.thread, 0, information)
                signal, code = struct.unpack_from("i4xi", information)
                return 0 if code >> 8 == _STOPPED_BY_TRACER else int(signal)
            time.sleep(0.0001)
        raise libc.failure(errno.ESRCH)


def _status(process: int, name: bytes) -> bytes:
    found = re.search(rb"\n%s:\s*(\d+)" % name, Path(f"/proc/{process}/status").read_bytes())
    if not found:  # it has ended
        raise libc.failure(errno.ESRCH)
    return found[1]
