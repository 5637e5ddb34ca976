"""One process's record, written as it happens: a rank may be killed at any time."""

import os
import time
from contextlib import suppress
from pathlib import Path

from .events import ALONE_MARKER, RECORD_SUFFIX, Event, Note, Plan, Problem

PEER_TIMEOUT_S = 120


class Record:
    def __init__(self, plan: Plan) -> None:
        self.folder = Path(plan.folder)
        self._peers = os.environ.get("LOCAL_WORLD_SIZE", "") if plan.wraps_launcher else ""
        self._is_rehearsal = plan.rank is not None
        self._written: set[str] = set()
        self.is_broken = False
        os.register_at_fork(after_in_child=self._written.clear)

    def write(self, event: Event) -> None:
        """Append an event, unless the very same one is there already."""
        if (key := repr((type(event), vars(event)))) in self._written or self.is_broken:
            return
        line = event.encode()
        self._written.add(key)
        try:
            with (self.folder / f"{os.getpid()}{RECORD_SUFFIX}").open("a") as file:
                file.write(line)
        except OSError:
            # Nothing more is written, so a record with a hole never looks finished.
            self.is_broken = True
            self.announce("broken")

    def problem(self, message: str) -> None:
        self.write(Problem(message))

    def note(self, message: str, error: Exception | None = None) -> None:
        """Tell the reader something that changes no verdict, with the error behind it."""
        if error is not None:
            message += ": " + (str(error).strip().partition("\n")[0] or type(error).__name__)
        self.write(Note(message))

    def announce(self, stage: str) -> None:
        with suppress(OSError):
            (self.folder / f"{os.getpid()}.{stage}").touch()

    def announce_if_alone(self, world_size: int) -> None:
        if len(self._announced("stepping")) >= (1 if self._is_rehearsal else world_size):
            with suppress(OSError):
                (self.folder / ALONE_MARKER).touch()

    def has_announced(self, stage: str) -> bool:
        return str(os.getpid()) in self._announced(stage)

    def wait_for(self, permission: str) -> bool:
        """Wait until `check` permits the next stage. False if it is no longer there to."""
        while not (self.folder / permission).exists():
            if self.is_broken or not any(map(_is_running, self._announced("supervising"))):
                return False
            time.sleep(0.01)
        return True

    def meet_peers(self, stage: str) -> None:
        """Wait until every training process on this node has reached the same stage."""
        self.announce(stage)
        expected = int(self._peers) if self._peers.isdigit() else 1
        deadline = time.monotonic() + PEER_TIMEOUT_S
        while time.monotonic() < deadline and not self.is_broken:
            peers = self._announced("stepping")
            late = [pid for pid in peers - self._announced(stage) if _is_running(pid)]
            if len(peers) >= expected and not late:
                return
            time.sleep(0.005)

    def _announced(self, stage: str) -> set[str]:
        return {marker.stem for marker in self.folder.glob(f"*.{stage}")}


def _is_running(pid: str) -> bool:
    try:
        state = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return False
    return state != "Z"
