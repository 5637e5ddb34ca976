"""Runs the command of `--on-finding`, which must not keep anyone waiting for a job's end."""

import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

from fp4audit.wording import say

_LIMIT_S = 60
# How long all commands together may keep standard error open after the job.
_GRACE_S, _POLL_S = 5, 0.1
_LAST_OUTPUT_S = 1
_STDERR = 2


class Command:
    def __init__(self, line: str, is_running: Callable[[], bool]) -> None:
        self._line, self._is_running = line, is_running
        self._grace_s: float = _GRACE_S

    def run(self, text: str) -> None:
        """It writes to a pipe, so that only this process holds the job's standard error."""
        source, sink = os.pipe()
        is_done = threading.Event()
        relay = threading.Thread(target=_relay, args=(source,), daemon=True)
        relay.start()
        threading.Thread(target=self._let_go_in_time, args=(is_done,), daemon=True).start()
        try:
            subprocess.run(
                self._line,
                shell=True,
                input=text.encode(),
                stdout=sink,
                stderr=sink,
                timeout=_LIMIT_S,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            say(f"--on-finding: {error}")
        finally:
            os.close(sink)
            relay.join(_LAST_OUTPUT_S)  # it may have left a process in the background
            is_done.set()

    def _let_go_in_time(self, is_done: threading.Event) -> None:
        while self._grace_s > 0 and not is_done.wait(_POLL_S):
            self._grace_s -= 0 if self._is_running() else _POLL_S
            if self._grace_s <= 0:
                os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)


def _relay(source: int) -> None:
    while output := os.read(source, 4096):
        with suppress(OSError):
            os.write(_STDERR, output)
    os.close(source)
