"""Standard streams that a closed pipe or a full disk cannot turn into a traceback."""

import errno
import io
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Forgiving(io.FileIO):
    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return memoryview(data).nbytes


def forgive() -> None:
    # A file that is opened later must not take a closed stream's number.
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):
            forgiving = io.TextIOWrapper(
                io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False)),
                stream.encoding if stream else "utf-8",
                "backslashreplace",
                line_buffering=name == "stderr" or os.isatty(descriptor),
            )
            setattr(sys, name, forgiving)


def lost_output() -> str | None:
    """Why standard output is incomplete. A reader that has left, like `head`, wanted no more."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = raw.error if isinstance(raw, _Forgiving) else None
    return error.strerror if error and error.errno != errno.EPIPE else None
