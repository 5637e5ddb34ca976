"""The process beside the job: it judges looks as they come, tells of news, and keeps the folder."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress

from fp4audit.capture.polling import wait_until
from fp4audit.errors import InputError
from fp4audit.watch.folder import Manifest, WatchFolder
from fp4audit.watch.inbox import Batch, batches
from fp4audit.watch.judging import Judge
from fp4audit.watch.lead import Lead
from fp4audit.watch.telling import Teller
from fp4audit.wording import say

_POLL_S, _RETRY_S = 0.5, 5
# For ranks that have not handed in a step's look. They may not have taken one.
_PATIENCE_S = 30
# It holds the job's standard error open, so it cannot stay. `report` judges what it leaves.
_LAST_WORK_S = 10
_SAVING_S = 5


class Watcher:
    def __init__(self, folder: WatchFolder, manifest: Manifest, teller: Teller) -> None:
        self._folder, self._manifest, self._teller = folder, manifest, teller
        self._judge: Judge | None = None
        self._first_seen: dict[int, float] = {}
        self._trouble: str | None = None
        self._is_saved = True

    def run(self, is_running: Callable[[], bool]) -> None:
        lead = Lead(self._folder.path)
        try:
            while is_running():
                self._turn(lead, _SAVING_S, is_last=False)
                wait_until(lambda: not is_running(), _RETRY_S if self._trouble else _POLL_S, 0.1)
            self._turn(lead, _LAST_WORK_S, is_last=True)
        finally:
            with suppress(OSError):
                lead.leave()
            self._teller.close()

    def _turn(self, lead: Lead, seconds: float, *, is_last: bool) -> None:
        """No error ends it: a disk may be full or away for a while."""
        try:
            if not (found := batches(self._folder.inbox)) and self._is_saved:
                return
            if not lead.is_ours():
                self._judge, self._is_saved = None, True
                return
            self._work(found if is_last else self._ready(found), time.monotonic() + seconds)
            self._trouble = None
        except Exception as error:
            trouble = str(error) if isinstance(error, InputError) else repr(error)
            trouble = error.strerror if isinstance(error, OSError) and error.strerror else trouble
            if trouble != self._trouble:
                say(f"cannot keep {self._folder.path} up to date: {trouble}. The job goes on.")
            self._trouble = trouble

    def _work(self, ready: list[Batch], deadline: float) -> None:
        folder = self._folder
        if self._judge is None:
            self._judge = Judge(folder.campaign(), folder.latest(), self._manifest.settings())
        done = []
        for batch in ready:
            if time.monotonic() > deadline:
                break
            done.append(batch)
            self._is_saved = False
            gc.disable()  # a large job's look has millions of rows
            try:
                news = self._judge.take(batch)
            finally:
                gc.enable()
            self._teller.tell(news, self._judge.campaign)
        if not self._is_saved:
            # Looks stay until they are saved, so that no finding is lost with this process.
            folder.save(self._judge.campaign, self._judge.latest)
            self._is_saved = True
        for batch in done:
            batch.delete()

    def _ready(self, found: list[Batch]) -> list[Batch]:
        now, seen = time.monotonic(), self._first_seen
        self._first_seen = seen = {each.time_us: seen.get(each.time_us, now) for each in found}
        ready = (
            at for at, b in enumerate(found) if b.is_full or now > seen[b.time_us] + _PATIENCE_S
        )
        return found[: max(ready, default=-1) + 1]
