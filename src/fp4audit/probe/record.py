"""One process's record, written as it happens: a rank may be killed at any time."""

import os
import time
from contextlib import nullcontext, suppress
from io import FileIO
from pathlib import Path

from .events import Event, Note, Problem
from .folders import ALONE_MARKER, RECORD_SUFFIX
from .plan import Plan

PEER_TIMEOUT_S = 120


class Record:
    def __init__(self, plan: Plan) -> None:
        self.folder = Path(plan.folder)
        self._peers = os.environ.get("LOCAL_WORLD_SIZE", "") if plan.wraps_launcher else ""
        self.is_rehearsal = plan.rank is not None
        self.is_of_worker = False  # such as a data loader's, in which nothing is recorded
        self.is_broken = False
        self._declared: set[str] = set()
        self._file: FileIO | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def write(self, event: Event) -> None:
        """Append an event. A declaration is written only once."""
        if not self.is_broken and self._is_new(event) and not self._append(event.encode().encode()):
            # Nothing more is written, so a record with a hole never looks finished.
            self.is_broken = True
            self.announce("broken")

    def _is_new(self, event: Event) -> bool:
        if not event.is_measurement:
            if (key := repr((type(event), vars(event)))) in self._declared:
                return False
            self._declared.add(key)
        return True

    def _append(self, line: bytes) -> bool:
        # A training process keeps its record open: opening it would cost every timed step.
        try:
            with nullcontext(self._file) if self._file else self._open() as file:
                return file.write(line) == len(line) and os.fstat(file.fileno()).st_nlink > 0
        except OSError:
            return False

    def keep_open(self) -> None:
        with suppress(OSError):
            self._file = self._file or self._open()

    def _open(self) -> FileIO:
        return FileIO(self.folder / f"{os.getpid()}{RECORD_SUFFIX}", "a")

    def _after_fork(self) -> None:
        self._declared.clear()
        self._file = None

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
        if len(self._announced("stepping")) >= (1 if self.is_rehearsal else world_size):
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
