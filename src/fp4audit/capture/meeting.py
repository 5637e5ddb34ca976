"""Lets the tasks of one `srun` meet in a folder that they share.

It needs no locks: `mkdir` elects, and a task that lives keeps touching a file.
Folders are listed, and files opened, because NFS may answer a plain `stat` from its cache.
"""

import math
import os
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import msgspec

from fp4audit.capture.polling import wait_until
from fp4audit.files import partial_beside, written_whole
from fp4audit.wording import Say, say

MEETING = ".fp4audit-meeting"
# Its folders, which hold a file for each task, and the names in its news.
_ALIVE, _ARRIVED, _LEFT, _NEWS = "alive", "arrived", "left", "news"
_OPEN, _FAILED, _JUDGE, _EXIT, _CLOSED = "open", "failed", "judge", "exit-", "closed"
_LONGEST_SILENCE_S, _HURRIED_SILENCE_S = 120, 15
_BEATS_IN_A_SILENCE = 24
_LEAVING_S = 5
_JUDGES_POLL_S = 0.1  # it is one task, and all others wait for it
_LAST_WORDS_S = 10  # in which a job may fail with an error of its own
_ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True)
class Task:
    """One of several copies of this command that Slurm started together."""

    number: int
    count: int
    launch: str  # what they share with no other attempt

    @classmethod
    def of_this_process(cls) -> "Task | None":
        names, get = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), os.environ.get
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun started a copy for each rank
            names = ("RANK", "WORLD_SIZE")
        launch = [get("SLURM_JOB_ID", ""), get("SLURM_STEP_ID", "")]
        launch += [get("SLURM_RESTART_COUNT", "0"), get("TORCHELASTIC_RESTART_COUNT", "0")]
        number, size = (get(name, "") for name in names)
        # Under `srun --pty`, only one task has a shell.
        if "SLURM_PTY_PORT" in os.environ or not all(map(str.isdecimal, (number, size, *launch))):
            return None
        return cls(int(number), int(size), ".".join(launch)) if int(size) > 1 else None


def speaker(task: Task | None) -> Say:
    """Tells of progress. A thousand tasks would all say the same, so only the first does."""
    return (lambda _: None) if task and task.number else say


@dataclass
class Arrival:
    """What a task has to show, once it is done."""

    audit: str | None = None  # where it saved it
    ranks: list[int] = field(default_factory=list)
    world_size: int | None = None
    is_apart: bool = False  # it ran a whole job by itself, and gave its own verdict


class Meeting:
    """A task's place in the meeting. The first to start opens it, and task 0 judges if it can."""

    def __init__(self, folder: Path, name: str, task: Task, timeout_s: float) -> None:
        self.task, self.silence_s = task, min(_LONGEST_SILENCE_S, timeout_s)
        self.has_arrived = self.is_judge = self.has_verdict = False
        self._heard: list[str] = []  # by the judge
        self._failure_seen_at, self._waiting_since = math.inf, 0.0
        # All tasks poll the shared file system, so the more there are, the more slowly each does.
        self._poll_s = min(0.05 + task.count / 1000, 1.0)
        self._has_left, self._name = threading.Event(), str(task.number)
        # A task's script may run one check after another.
        homes = (folder / f"{MEETING}-{task.launch}-{name}-{n}" for n in count())
        self._home = next(each for each in homes if not (each / _ALIVE / self._name).exists())
        folder.mkdir(parents=True, exist_ok=True)
        self.is_opener = _elect(self._home)
        for each in (_ALIVE, _ARRIVED, _LEFT, _NEWS):
            (self._home / each).mkdir(exist_ok=True)
        (self._home / _ALIVE / self._name).touch()
        threading.Thread(target=self._beat, daemon=True).start()

    def open(self) -> None:
        """Say that earlier audits are out of the way, or wait until the opener says so."""
        if self.is_opener:
            self._tell(_OPEN)
            for other in self._home.parent.glob(f"{MEETING}-*"):
                if 0 < _touched(other) < self._now() - _ABANDONED_AFTER_S:
                    shutil.rmtree(other, ignore_errors=True)
        wait_until(
            lambda: bool({_OPEN, _FAILED} & self._names(_NEWS)), self.silence_s, self._poll_s
        )

    def started(self) -> set[int]:
        return {int(name) for name in self._names(_ALIVE)}

    def call_off(self) -> None:
        """Have the other tasks stop their jobs, which would wait for this one's ranks."""
        self._tell(_FAILED)

    def hurry(self) -> None:
        """Wait less for silent tasks: by default, Slurm's SIGKILL follows its SIGTERM in 30 s."""
        self.silence_s = min(self.silence_s, _HURRIED_SILENCE_S)

    def is_called_off(self) -> bool:
        return time.monotonic() > self._failure_seen_at + _LAST_WORDS_S

    def hold(self, path: Path) -> Path:
        """A second name for a file, under which no other job in the folder moves or replaces it."""
        try:
            os.link(path, self._home / path.name)
        except OSError:  # the judge then tells another job's audit by its launch
            return path
        return self._home / path.name

    def arrive(self, arrival: Arrival) -> None:
        self.has_arrived = True
        with written_whole(self._home / _ARRIVED / self._name) as draft:
            draft.write_bytes(msgspec.json.encode(arrival))
        self._waiting_since = _touched(self._home / _ARRIVED / self._name)

    def arrival_of(self, number: int) -> Arrival | None:
        """Wait for a task. None if it has been silent for too long, or has never started."""
        path = self._home / _ARRIVED / str(number)
        while not (_touched(path) or path.name in self._names(_ARRIVED)):
            if self._is_lost(path.name):
                return None
            time.sleep(_JUDGES_POLL_S)
        self._heard.append(path.name)
        return msgspec.json.decode(path.read_bytes(), type=Arrival)

    def give_verdict(self, exit_code: int) -> None:
        """Tell the others, and wait until they know: the first to exit may get them all killed."""
        with suppress(OSError), written_whole(self._home / _NEWS / f"{_EXIT}{exit_code}") as draft:
            draft.write_text(" ".join(self._heard))
        self._note_leaving()
        wait_until(lambda: self._names(_LEFT) >= self._names(_ARRIVED), _LEAVING_S, _JUDGES_POLL_S)
        self.leave()
        self._tell(_CLOSED)

    def verdict(self) -> int | None:
        """Wait for the judge's exit code. None if this task is to judge, or was not judged."""
        while not (codes := self._exit_codes()):
            if pulse := _touched(self._home / _NEWS / _JUDGE):
                if self._is_silent(pulse):
                    return None
                # Its pulse changes only with a beat, and every look loads the file system.
                wait_until(lambda: bool(self._exit_codes()), self._beat_s, self._poll_s)
            elif self._becomes_judge():
                self.is_judge = True
                return None
            else:
                time.sleep(self._poll_s)
        exit_code = int(codes[0].removeprefix(_EXIT))
        # A pass speaks only for the tasks that were heard.
        heard = [self._name] if exit_code else (self._home / _NEWS / codes[0]).read_text().split()
        self.has_verdict = self._name in heard
        return exit_code if self.has_verdict else None

    def wait_for_close(self) -> None:
        """Say that this task knows the verdict, and stay until all do."""
        self._note_leaving()
        wait_until(self._is_closed, 2 * _LEAVING_S, self._poll_s / 3)  # the wait is short

    def leave(self, *, is_last: bool = False) -> None:
        """The last task removes the meeting. While one may still start, it has to stay."""
        self._note_leaving()
        if is_last or len(self._names(_LEFT)) == self.task.count:
            # The news goes last, since the others exit as soon as it has.
            for each in (_ALIVE, _ARRIVED, _LEFT):
                shutil.rmtree(self._home / each, ignore_errors=True)
            with suppress(OSError):
                shutil.rmtree(self._home.rename(partial_beside(self._home)))

    @property
    def _beat_s(self) -> float:
        return self.silence_s / _BEATS_IN_A_SILENCE

    def _exit_codes(self) -> list[str]:
        return [name for name in self._names(_NEWS) if name.startswith(_EXIT)]

    def _note_leaving(self) -> None:
        self._has_left.set()
        with suppress(OSError):
            (self._home / _LEFT / self._name).touch()

    def _becomes_judge(self) -> bool:
        if self.task.number and not (self._is_lost("0") or _touched(self._home / _LEFT / "0")):
            return False
        return not self._home.exists() or _elect(self._home / _NEWS / _JUDGE)

    def _is_lost(self, name: str) -> bool:
        return self._is_silent(_touched(self._home / _ALIVE / name) or self._waiting_since)

    def _is_silent(self, pulse: float) -> bool:
        now = self._now()
        return not now or now > pulse + self.silence_s

    def _is_closed(self) -> bool:
        return _CLOSED in (self._names(_NEWS) or {_CLOSED})

    def _tell(self, news: str) -> None:
        with suppress(OSError):
            (self._home / _NEWS / news).touch()

    def _names(self, folder: str) -> set[str]:
        with suppress(OSError):
            return {name for name in os.listdir(self._home / folder) if name[0] != "."}  # noqa: PTH208
        return set()

    def _now(self) -> float:
        """The time by the file system's clock, which stamps all pulses. 0 if the folder is gone."""
        return _touched(self._home / _ALIVE / self._name)

    def _beat(self) -> None:
        while not self._has_left.wait(self._beat_s):
            with suppress(OSError):
                os.utime(self._home / _ALIVE / self._name)
                if self.is_judge:
                    os.utime(self._home / _NEWS / _JUDGE)
            if _FAILED in self._names(_NEWS):
                self._failure_seen_at = min(self._failure_seen_at, time.monotonic())


def _elect(folder: Path) -> bool:
    """Whether this task is the one that makes the folder."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _touched(path: Path) -> float:
    """When a file or folder last changed, or 0 if it is not there."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return 0
    try:
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
