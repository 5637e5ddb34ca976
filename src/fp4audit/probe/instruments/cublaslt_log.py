"""Turns on cuBLASLt's log, a witness of operand types that owes nothing to the probe's hooks.

Its environment variables would log every step, and slow the timed ones.
"""

import ctypes
import os
from pathlib import Path

from ..folders import CUBLASLT_SUFFIX
from ..instrument import Instrument, Step, Window

_TRACE_MASK = 2


class CublasLtLog(Instrument):
    def attach(self, window: Window, step: Step) -> None:
        if library := _loaded_library():
            path = self.record.folder / f"{os.getpid()}{CUBLASLT_SUFFIX}"
            library.cublasLtLoggerOpenFile(bytes(path))
            library.cublasLtLoggerSetMask(_TRACE_MASK)

    def detach(self) -> None:
        if library := _loaded_library():
            library.cublasLtLoggerSetMask(0)


def _loaded_library() -> ctypes.CDLL | None:
    if any(name.startswith("CUBLASLT_LOG") for name in os.environ):
        return None  # The log is the user's own.
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    paths = (path for path in mapped if "/libcublasLt.so" in path and Path(path).exists())
    return next(map(ctypes.CDLL, paths), None)
