"""Makes, moves and removes the job's own files on the real disk, and keeps track of them."""

import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fp4audit.guard.journal import MARKS, Entry, FolderTimes, Journal, mark_of
from fp4audit.guard.libc import identity
from fp4audit.guard.private_file import PrivateFile
from fp4audit.guard.stamps import Stamps, is_anothers, void_stamp

Result = TypeVar("Result")
# How much earlier another node may have started. Older marks are those of a run that was killed.
_HEAD_START_S = 60
# A file is marked just after it is made.
_MARKING_S = 0.1


class Made:
    def __init__(self, journal: Journal, has_peers: Callable[[], bool]) -> None:
        self.paths: dict[str, str | None] = {}  # each with its identity
        self._journal, self._has_peers = journal, has_peers
        self._times: dict[str, FolderTimes] = {}
        self._sockets: set[str] = set()
        self._started = time.time()
        self._stamps = Stamps()

    def owns(self, path: str, status: os.stat_result) -> bool:
        """Whether this job made it, on this node or another."""
        if path in self._sockets and stat.S_ISSOCK(status.st_mode):
            return True
        if (found := identity(path)) is None or is_anothers(path, mark_of(path, found)):
            return False
        return self.paths.get(path) == found or self._is_a_peers(path, found, status)

    def make(self, path: str, create: Callable[[], Result], lineage: list[int] | None) -> Result:
        """Call `create`, which must fail if `path` exists. Without a lineage, the file lasts."""
        if lineage is None:
            result = create()
            self.paths[path] = identity(path)
            return result
        with self._changing(os.path.dirname(path)):
            self._journal.write(Entry(path, None, lineage))
            try:
                result = create()
            except OSError:
                self._journal.write(Entry(path, "", lineage))
                raise
            self._note(path, identity(path), lineage)
        return result

    def expect_closing(self, path: str) -> None:
        """Whatever is written to this new file after the job has closed it is another job's."""
        if (its_identity := self.paths[path]) and self._has_peers():
            self._stamps.stamp_once_closed(path, mark_of(path, its_identity))

    def expect_change(self, path: str) -> None:
        if its_identity := identity(path):
            void_stamp(mark_of(path, its_identity))

    def expect_socket(self, path: str, lineage: list[int]) -> None:
        self._journal.write(Entry(path, None, lineage))
        self._sockets.add(path)

    def move(self, path: str, to: str, inside: list[str], lineage: list[int] | None) -> None:
        """Rename a file, or a folder with the relative paths `inside` it."""
        moving = {name: identity(path + name) for name in ["", *inside]}
        replaced = identity(to)
        with self._changing(os.path.dirname(path)), self._changing(os.path.dirname(to)):
            self._note(to, moving[""], lineage)
            for name in inside if lineage is not None else ():
                self._journal.write(Entry(to + name, moving[name], lineage or []))
            os.rename(path, to)
            self._unmark(path, moving[""])
            self._unmark(to, replaced)
        for name, its_identity in moving.items():
            self.paths.pop(path + name, None)
            self.paths[to + name] = its_identity
            if lineage is None:
                self._unmark(to + name, its_identity)

    def remove(self, path: str, remove: Callable[[str], None]) -> None:
        its_identity = identity(path)
        with self._changing(os.path.dirname(path)):
            remove(path)
            self._unmark(path, its_identity)
        self.paths.pop(path, None)

    def withdraw(self, path: str) -> PrivateFile:
        """Take a file's name away."""
        file = PrivateFile(path)
        self.remove(path, os.unlink)
        return file

    def unmark_all(self) -> None:
        for path, its_identity in self.paths.items():
            mark = its_identity and mark_of(path, its_identity)
            if mark and os.path.exists(mark) and not is_anothers(path, mark):
                with suppress(OSError), self._changing(os.path.dirname(path)):
                    self._unmark(path, its_identity)

    def private_file(self, folder: str) -> PrivateFile:
        """An empty one on the disk of `folder`, which has the room that the job counts on."""
        with suppress(OSError), open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)) as file:
            return PrivateFile(f"/proc/self/fd/{file.fileno()}")
        # NFS and Lustre lack that, and NFS keeps a name for a removed file while it is open.
        with suppress(OSError), self._changing(folder):
            os.makedirs(marks := os.path.join(folder, MARKS), exist_ok=True)
            return _removed_file(marks)
        return _removed_file(None)

    def _note(self, path: str, its_identity: str | None, lineage: list[int] | None) -> None:
        self.paths[path] = its_identity
        if lineage is None or its_identity is None:
            return
        self._journal.write(Entry(path, its_identity, lineage))
        if self._has_peers():
            self._adopt(os.path.dirname(path))
            _touch(mark_of(path, its_identity))

    def _adopt(self, folder: str) -> None:
        """Share the removal of a folder that another node made: either may be the last in it."""
        if folder in self.paths or not (found := identity(folder)):
            return
        if os.path.exists(mark_of(folder, found)):
            self._journal.write(Entry(folder, found, []))
            self.paths[folder] = found
            self._adopt(os.path.dirname(folder))

    def _is_a_peers(self, path: str, its_identity: str, status: os.stat_result) -> bool:
        if status.st_ctime < self._started - _HEAD_START_S or not self._has_peers():
            return False
        mark = mark_of(path, its_identity)
        if not os.path.exists(mark) and abs(time.time() - status.st_ctime) < _MARKING_S:
            time.sleep(_MARKING_S)
        with suppress(OSError):
            marked = os.stat(mark)
            return marked.st_uid == os.getuid() and marked.st_mtime > self._started - _HEAD_START_S
        return False

    def _unmark(self, path: str, its_identity: str | None) -> None:
        if its_identity:
            with suppress(OSError):
                os.unlink(mark := mark_of(path, its_identity))
                os.rmdir(os.path.dirname(mark))

    @contextmanager
    def _changing(self, folder: str) -> Iterator[None]:
        """Keep the time that a folder would have without us."""
        found_ns, known = os.stat(folder).st_mtime_ns, self._times.get(folder)
        original_ns = known.original_ns if known and known.left_ns == found_ns else found_ns
        self._times[folder] = FolderTimes(folder, original_ns, found_ns)
        try:
            yield
        finally:
            self._times[folder] = FolderTimes(folder, original_ns, os.stat(folder).st_mtime_ns)
            self._journal.write(self._times[folder])


def _touch(mark: str) -> None:
    for _attempt in range(3):  # another node may remove the folder as it empties
        with suppress(OSError):
            os.makedirs(os.path.dirname(mark), exist_ok=True)
            return os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600))
    return None


def _removed_file(folder: str | None) -> PrivateFile:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        return PrivateFile(file.name)
