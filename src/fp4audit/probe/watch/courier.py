"""Takes looks to the watch folder on a thread of its own, so that no step waits for a disk."""

import gzip
import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from typing import NamedTuple

from ..events import Event, Look
from ..folders import INBOX, PULSE, PULSE_BYTES

_MOST_WAITING = 16
# What a rank leaves in the inbox while nobody empties it. The oldest looks go first.
_MOST_BYTES, _ALWAYS_KEPT, _BLOCK_BYTES = 1 << 20, 4, 4096
_BEHIND_S = 60


class _Sent(NamedTuple):
    path: Path
    size: int
    time: float


class Courier:
    def __init__(self, folder: Path) -> None:
        self.is_behind = False  # the watcher, as of the latest look
        self._folder = folder
        self._waiting: Queue[tuple[Look, list[Event]] | None] = Queue(_MOST_WAITING)
        self._sent: deque[_Sent] = deque()
        self._thread = threading.Thread(target=self._serve, name="fp4audit", daemon=True)
        self._thread.start()

    def send(self, look: Look, events: list[Event]) -> None:
        with suppress(Full):
            self._waiting.put_nowait((look, events))

    def finish(self, timeout_s: float) -> None:
        with suppress(Full):
            self._waiting.put_nowait(None)
            self._thread.join(timeout_s)

    def _serve(self) -> None:
        while errand := self._waiting.get():
            for work in (self._beat, self._deliver, self._tidy):
                # A look that is lost shows as unwatched steps.
                with suppress(Exception):
                    work(*errand)

    def _beat(self, look: Look, _events: list[Event]) -> None:
        """Tell how far the job has come. Writing in place works even on a full disk."""
        if look.rank == 0:
            with (self._folder / PULSE).open("r+b") as file:
                file.write(look.encode().encode().ljust(PULSE_BYTES))

    def _deliver(self, look: Look, events: list[Event]) -> None:
        path = self._folder / INBOX / look.file_name
        draft = path.with_name(f".{os.getpid()}-{path.name}")
        try:
            path.parent.mkdir(exist_ok=True)
            with gzip.open(draft, "wb", compresslevel=6) as file:
                for event in (look, *events):
                    file.write(event.encode().encode())
                    time.sleep(0)  # lets the training thread have the interpreter
            size = draft.stat().st_size
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)
        self._sent.append(_Sent(path, max(size, _BLOCK_BYTES), look.time))

    def _tidy(self, look: Look, _events: list[Event]) -> None:
        sent = self._sent
        while sent and not sent[0].path.exists():
            sent.popleft()
        self.is_behind = bool(sent) and sent[0].time < look.time - _BEHIND_S
        while len(sent) > _ALWAYS_KEPT and sum(each.size for each in sent) > _MOST_BYTES:
            sent.popleft().path.unlink(missing_ok=True)
