"""The files as the job sees them: the real ones, and what it believes it has changed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fp4audit.guard.journal import MARKS
from fp4audit.guard.libc import failure
from fp4audit.guard.private_file import PrivateFile

# Where the contents of a name really are.
Location = str | PrivateFile
_MOST_LINKS = 40


class Place(NamedTuple):
    """What a path leads to."""

    slot: str  # its name within the real path of its folder
    location: Location
    status: os.stat_result | None  # None if nothing is there
    is_diverted: bool  # the kernel would find something else

    def is_a(self, kind: int) -> bool:
        return self.status is not None and stat.S_IFMT(self.status.st_mode) == kind

    @property
    def folder(self) -> str:
        return os.path.dirname(self.slot)


class View:
    def __init__(self) -> None:
        # A path without any of these names means the same to the kernel as to the job.
        self.names: set[str] = set()
        self.copies: dict[str, PrivateFile] = {}  # of old files, under whatever name
        self._entries: dict[str, dict[str, Location | None]] = {}  # by folder; None is deleted
        self._slots: dict[str, str] = {}  # of the folders that stand in for others
        self._searched: set[str] = set()

    def find(self, start: str, path: str, proc: str, *, follow: bool) -> Place:
        """Resolve a path as the kernel would. `proc` is what /proc/self means to the caller."""
        folder, links, is_diverted = start, 0, False
        waiting = _components(path)
        while waiting:
            name = waiting.pop()
            if name == "..":
                is_diverted |= folder in self._slots
                folder = os.path.dirname(self._slots.get(folder, folder))
                continue
            if folder == "/proc" and name in ("self", "thread-self"):
                folder = proc
                continue
            place = self.entry(folder, name)
            is_diverted |= place.is_diverted
            if place.is_a(stat.S_IFLNK) and (waiting or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                target = os.readlink(place.location)
                if folder.startswith("/proc/") and not (waiting or _is_a_name(target)):
                    return self.opened(place.slot)
                if not (waiting or folder.startswith(("/proc/", "/dev"))):
                    self.names.add(name)  # what it leads to may be about to change
                waiting += _components(target)
                folder = "/" if target.startswith("/") else folder
            elif not waiting:
                return place._replace(is_diverted=is_diverted)
            elif place.is_a(stat.S_IFDIR):
                folder = os.fspath(place.location)
            else:
                raise failure(errno.ENOTDIR if place.status else errno.ENOENT)
        return Place(self._slots.get(folder, folder), folder, os.stat(folder), is_diverted)

    def opened(self, link: str) -> Place:
        """The file that is open behind a link under /proc, whatever has become of its name."""
        target = os.readlink(link)
        where = target if _is_a_name(target) else link
        return Place(where, where, os.stat(link), False)

    def entry(self, folder: str, name: str) -> Place:
        slot = os.path.join(folder, name)
        location = self._entries.get(folder, {}).get(name, slot)
        if location is None:
            return Place(slot, slot, None, True)
        location = self.copies.get(location, location) if isinstance(location, str) else location
        try:
            status = os.stat(location, follow_symlinks=isinstance(location, PrivateFile))
        except FileNotFoundError:
            status = None
        return Place(slot, location, status, location != slot)

    def listing(self, folder: str) -> dict[str, int]:
        """The names in a folder, each with its kind."""
        with os.scandir(folder) as entries:
            kinds = {entry.name: _kind(entry) for entry in entries if entry.name != MARKS}
        for name in self._entries.get(folder, ()):
            kinds.pop(name, None)
            if status := self.entry(folder, name).status:
                kinds[name] = stat.S_IFMT(status.st_mode)
        return kinds

    def differs_in(self, folder: str) -> bool:
        return bool(self._entries.get(folder))

    def put(self, slot: str, location: Location | None) -> None:
        """From now on this name leads to `location`, or to nothing."""
        folder, name = os.path.split(slot)
        entries = self._entries.setdefault(folder, {})
        if location == slot or (location is None and not os.path.lexists(slot)):
            entries.pop(name, None)
        else:
            entries[name] = location
            self.watch(slot)

    def put_folder(self, slot: str, stand_in: str) -> None:
        self._slots[stand_in] = slot
        self.names.add("..")
        self.put(slot, stand_in)

    def put_copy(self, original: str, copy: PrivateFile) -> None:
        self.copies[original] = copy
        self.watch(original)

    def watch(self, slot: str) -> None:
        """Look closely at paths with this name, or with that of a link which may lead to it."""
        self.names.add(os.path.basename(slot))
        folder = self.real_folder(os.path.dirname(slot))
        for near in {folder, os.path.dirname(folder), os.getcwd()} - self._searched:
            self._searched.add(near)
            with suppress(OSError), os.scandir(near) as entries:
                self.names.update(entry.name for entry in entries if entry.is_symlink())

    def real_folder(self, folder: str) -> str:
        """The folder itself, or the nearest above it that is no stand-in."""
        while folder in self._slots:
            folder = os.path.dirname(self._slots[folder])
        return folder

    def path_of(self, slot: str) -> str:
        """What the job calls it."""
        folder, name = os.path.split(slot)
        return (
            os.path.join(self.path_of(self._slots[folder]), name) if folder in self._slots else slot
        )

    def working_folder(self, link: str) -> str | None:
        """What the job calls the folder behind a link under /proc, if that is a stand-in."""
        slot = self._slots.get(os.readlink(link)) if self._slots else None
        return slot and self.path_of(slot)

    def differences(self) -> Iterator[tuple[str, Location | None]]:
        for folder, entries in self._entries.items():
            yield from ((os.path.join(folder, name), to) for name, to in entries.items())


def _components(path: str) -> list[str]:
    """The last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _is_a_name(target: str) -> bool:
    """A link under /proc may lead to a pipe or a deleted file, which only the kernel can follow."""
    return target.startswith("/") and not target.endswith(" (deleted)") and MARKS not in target


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
