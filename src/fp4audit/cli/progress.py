"""Shows on standard error what a long read is doing. A short one shows nothing."""

import shutil
import sys
import threading
import time

import click

from fp4audit.readers.progress import Progress
from fp4audit.render.escaping import printable

_QUIET_S = 2.0
_REDRAW_S = 0.2
_NEW_LINE_S = 5.0  # in a log, where a line cannot be drawn over
_ERASE = "\r\x1b[K"


class ProgressLine:
    def __init__(self) -> None:
        self._activity, self._share = "", 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> "ProgressLine":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def begin(self, activity: str) -> Progress:
        self._activity, self._share = activity, 0.0
        return self._advance

    def _advance(self, share: float) -> None:
        self._share = share

    def _show(self) -> None:
        started, is_terminal = time.monotonic(), sys.stderr.isatty()
        pause = _QUIET_S
        while not self._done.wait(pause):
            share = f"{self._share:.0%}, " if 0 < self._share <= 1 else ""
            elapsed = time.monotonic() - started
            line = f"fp4audit: {printable(self._activity)} ({share}{elapsed:.0f} s)"
            if is_terminal:
                line = _ERASE + line[: shutil.get_terminal_size().columns - 1]
            click.echo(line, nl=not is_terminal, err=True)
            pause = _REDRAW_S if is_terminal else _NEW_LINE_S
        if is_terminal and pause != _QUIET_S:
            click.echo(_ERASE, nl=False, err=True)
