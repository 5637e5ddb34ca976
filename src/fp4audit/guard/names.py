"""Makes, removes and renames files for the job: on the disk if they are its own, else in its view.

A new name is real while other nodes may need it. Once the job trains and has no other node, its
files have no name on the disk, so that none is left even if all our processes are killed at once.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fp4audit.guard.areas import Areas
from fp4audit.guard.call import Call
from fp4audit.guard.journal import MARKS, Journal, entries
from fp4audit.guard.libc import failure
from fp4audit.guard.made import Made, Result
from fp4audit.guard.orders import DELETED, JOURNAL, REPLACED, STAND_INS, WRITTEN, Orders
from fp4audit.guard.private_file import PrivateFile
from fp4audit.guard.view import Location, Place, View

_NEW = os.O_CREAT | os.O_EXCL
# Whoever opens an SQLite database applies these files to it.
_BESIDE_DATABASE = re.compile(r"(.*)-(journal|wal|shm)")
# Each takes a descriptor of ours. More than these are a data set, which the janitor removes.
_MOST_WITHDRAWN = 500
# A call that was just let through has yet to find its file.
_SETTLING_S = 0.02


class Names:
    def __init__(self, orders: Orders, view: View) -> None:
        self._orders, self._view, self.areas = orders, view, Areas(orders)
        self._made = Made(Journal(os.path.join(orders.folder, JOURNAL)), self._has_peers)
        self._stand_ins = os.path.realpath(os.path.join(orders.folder, STAND_INS))
        self._modified_ns: dict[str, int] = {}  # of the old files that were copied
        self._alone_marker, self._is_alone = os.path.realpath(orders.alone_marker), False

    def is_own(self, place: Place) -> bool:
        """Whether the job may really change what is there."""
        where = place.location
        if isinstance(where, PrivateFile) or self.areas.is_unprotected(where):
            return True
        if place.status is None or where.startswith(self._stand_ins):
            return True
        return self._made.owns(where, place.status)

    def claim(self, place: Place) -> bool:
        """The same, for a file that the job is about to change."""
        if (is_own := self.is_own(place)) and isinstance(place.location, str):
            self._made.expect_change(place.location)
        return is_own

    def create(self, call: Call, place: Place, flags: int, mode: int) -> int:
        """Open a new file."""
        if self._may_be_real(call, place):
            descriptor = self._make(call, place, partial(os.open, place.slot, flags | _NEW, mode))
            if not (self._stays_real(place.slot) or self.areas.is_lock(place.slot)):
                self._made.expect_closing(place.slot)
            return descriptor
        file = self._private_file(place.slot)
        descriptor = file.open(flags)
        os.fchmod(descriptor, mode & ~call.umask)
        self._view.put(place.slot, file)
        return descriptor

    def copy(self, original: str) -> PrivateFile:
        """Give the job its own version of an old file."""
        status, file = os.stat(original), self._private_file(original)
        file.begin_with(original, status)
        os.chmod(file, status.st_mode | stat.S_IRUSR | stat.S_IWUSR)
        self._view.put_copy(original, file)
        self._modified_ns[original] = status.st_mtime_ns
        return file

    def add(self, call: Call, place: Place, kind: int, create: Callable[[str], None]) -> None:
        """Make a folder, link or pipe, by calling `create` with a path."""
        if place.status:
            raise failure(errno.EEXIST)
        if kind != stat.S_IFLNK and _kind_of(place.slot) == kind:
            # One that only seemed gone serves again, so that other nodes find it too.
            self._view.put(place.slot, place.slot)
        elif self._may_be_real(call, place):
            self._make(call, place, partial(create, place.slot))
        else:
            create(stand_in := self.stand_in(place))
            (self._view.put_folder if kind == stat.S_IFDIR else self._view.put)(
                place.slot, stand_in
            )
        if kind == stat.S_IFLNK:
            self._view.names.add(os.path.basename(place.slot))

    def stand_in(self, place: Place) -> str:
        """A free path in our own folder."""
        return os.path.join(tempfile.mkdtemp(dir=self._stand_ins), os.path.basename(place.slot))

    def expect_socket(self, call: Call, place: Place) -> None:
        self._made.expect_socket(place.slot, call.lineage)

    def link(self, call: Call, source: Place, target: Place) -> None:
        if target.status:
            raise failure(errno.EEXIST)
        if source.is_a(stat.S_IFDIR):
            raise failure(errno.EPERM)
        where, is_real = source.location, self._may_be_real(call, target)
        if isinstance(where, str) and self.claim(source):
            if is_real:
                # linkat, unlike link, can follow /proc to a file that has no name yet.
                follow = where.startswith("/proc/")
                link = partial(os.link, where, target.slot, src_dir_fd=0, follow_symlinks=follow)
                return self._make(call, target, link)
            where = self._detached(source)
            self._view.put(source.slot, where)
        return self._view.put(target.slot, where)

    def remove(self, place: Place) -> None:
        """Remove a file, or a folder that the job sees as empty."""
        is_folder = place.is_a(stat.S_IFDIR)
        if is_folder and self._view.listing(os.fspath(place.location)):
            raise failure(errno.ENOTEMPTY)
        self._require_writable(place)
        if self._is_really_there(place):
            try:
                return self._made.remove(place.slot, os.rmdir if is_folder else os.unlink)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # with what the job does not see
                    raise
        return self._view.put(place.slot, None)

    def rename(self, call: Call, source: Place, target: Place) -> None:
        is_folder = source.is_a(stat.S_IFDIR)
        if source.location == target.location and target.status:
            return
        if self._view.path_of(target.slot).startswith(f"{self._view.path_of(source.slot)}/"):
            raise failure(errno.EINVAL)
        if target.status and target.is_a(stat.S_IFDIR) != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and target.status and self._view.listing(os.fspath(target.location)):
            raise failure(errno.ENOTEMPTY)
        self._require_writable(source)
        is_real = self._may_be_real(call, target)
        if is_real and (inside := self._own_tree(source)) is not None:
            self._made.move(source.slot, target.slot, inside, self._lineage(call, target))
            self._view.put(target.slot, target.slot)
        elif is_folder:
            self._move_contents(call, source, target)
        elif is_real and isinstance(source.location, PrivateFile):
            self._publish(call, source, source.location, target)
        else:
            where = self._detached(source) if self._is_really_there(source) else source.location
            if target.status:
                self.remove(target)
            self._view.put(target.slot, where)
            self._view.put(source.slot, None)
        if source.is_a(stat.S_IFLNK):
            self._view.names.add(os.path.basename(target.slot))

    def notice_alone_marker(self, call: Call, place: Place) -> None:
        """If the job is making that file, take what it has made so far off the disk."""
        if self._is_alone or place.slot != self._alone_marker:
            return
        self._is_alone = True
        self._made.unmark_all()
        rank = call.lineage[0]
        paths = {
            entry.path
            for entry in entries(Path(self._orders.folder, JOURNAL))
            if self._made.paths.get(entry.path) and not self._stays_real(entry.path)
            # The next turn needs this rank's data index.
            if not (self._orders.is_rehearsal and rank in entry.lineage)
            or self.areas.is_lock(entry.path)
        }
        if paths:
            time.sleep(_SETTLING_S)
        for path in sorted(paths, reverse=True)[:_MOST_WITHDRAWN]:  # a folder after its files
            with suppress(OSError):
                self._withdraw(self._view.entry(*os.path.split(path)))

    def changes(self) -> dict[str, str]:
        """What would differ if the job had had its way, without caches and temporary files."""
        found = dict.fromkeys(self._made.paths, WRITTEN)
        for original, copy in self._view.copies.items():
            if os.stat(copy).st_mtime_ns != self._modified_ns[original]:
                found[original] = REPLACED
        for slot, location in self._view.differences():
            was_there = os.path.lexists(slot) and slot not in self._made.paths
            if location or was_there:
                change = DELETED if location is None else REPLACED if was_there else WRITTEN
                found[self._view.path_of(slot)] = change
            else:
                found.pop(slot, None)
        folders = {os.path.dirname(path) for path in found}
        return {
            path: change
            for path, change in found.items()
            if not (path in folders or self._stays_real(path))
        }

    def _has_peers(self) -> bool:
        return not (self._orders.is_rehearsal or self._is_alone)

    def _stays_real(self, path: str) -> bool:
        """Whether a new file there is neither a result nor a state of the job's."""
        areas = self.areas
        is_for_cache = areas.is_in_cache(path) or areas.leads_to_cache(path)
        return is_for_cache or areas.is_unprotected(path) or self._is_temporary(path)

    def _is_beside_old_database(self, path: str) -> bool:
        if not (found := _BESIDE_DATABASE.fullmatch(path)):
            return False
        database = self._view.entry(*os.path.split(found[1]))
        return bool(database.status) and not self._is_really_there(database)

    def _withdraw(self, place: Place) -> None:
        if not self._is_really_there(place):
            return
        if not place.is_a(stat.S_IFDIR):
            self._view.put(place.slot, self._detached(place))
        elif self.areas.is_lock(place.slot):  # any other may be a process's working folder
            inside = [self._view.entry(place.slot, name) for name in self._view.listing(place.slot)]
            self._made.remove(place.slot, os.rmdir)
            os.mkdir(stand_in := self.stand_in(place))
            self._view.put_folder(place.slot, stand_in)
            for each in inside:
                self._view.put(each.slot, None)
                self._view.put(os.path.join(stand_in, os.path.basename(each.slot)), each.location)

    def _is_really_there(self, place: Place) -> bool:
        return bool(place.status) and place.location == place.slot and self.is_own(place)

    def _is_temporary(self, path: str) -> bool:
        entries = self.areas.temporary_entries(path)
        return any(entry in self._made.paths or not os.path.lexists(entry) for entry in entries)

    def _may_be_real(self, call: Call, place: Place) -> bool:
        """Whether a file that the job puts there gets that name on the disk."""
        self._require_writable(place)
        if self.areas.is_unprotected(place.slot):
            return True
        is_taken = os.path.lexists(place.slot) and not self._is_really_there(place)
        if is_taken or place.slot.startswith(self._stand_ins):
            return False
        if self._is_beside_old_database(place.slot):
            return False
        self.areas.learn(call.environment)
        return not self._is_alone or self._stays_real(place.slot)

    def _lineage(self, call: Call, place: Place) -> list[int] | None:
        """Whom to name in the journal for a new file. None if the file is to last."""
        slot, areas = place.slot, self.areas
        # Bytecode would keep a folder of the job's own modules from being removed.
        beside, bytecode, _ = slot.partition("/__pycache__")
        is_kept = areas.is_in_cache(slot) and not areas.is_lock(slot)
        if bytecode and beside in self._made.paths and not areas.is_in_cache(beside):
            is_kept = False
        return None if is_kept or areas.is_unprotected(slot) else call.lineage

    def _make(self, call: Call, place: Place, create: Callable[[], Result]) -> Result:
        os.umask(call.umask)
        result = self._made.make(place.slot, create, self._lineage(call, place))
        self._view.put(place.slot, place.slot)
        return result

    def _private_file(self, path: str) -> PrivateFile:
        if not self.areas.is_lock(path):
            return self._made.private_file(self._view.real_folder(os.path.dirname(path)))
        # filelock takes a file without any name for a lock that was just released, and tries again.
        with tempfile.NamedTemporaryFile(dir=self._stand_ins, delete=False) as named:
            return PrivateFile(named.name)

    def _require_writable(self, place: Place) -> None:
        if not os.access(place.folder, os.W_OK | os.X_OK):
            raise failure(errno.EACCES)

    def _detached(self, place: Place) -> Location:
        """Take one of the job's own files off the disk, to live on in the view."""
        where = os.fspath(place.location)
        if where.startswith(self._stand_ins):
            return where
        if where.startswith("/proc/"):
            return PrivateFile(where)
        if place.is_a(stat.S_IFREG) and self.areas.is_lock(where):
            shutil.copy2(where, lock := self._private_file(where))
            self._made.remove(where, os.unlink)
            return lock
        if place.is_a(stat.S_IFREG):
            return self._made.withdraw(where)
        if place.is_a(stat.S_IFLNK):
            os.symlink(os.readlink(where), stand_in := self.stand_in(place))
            self._made.remove(where, os.unlink)
            return stand_in
        return where

    def _own_tree(self, place: Place) -> list[str] | None:
        """The paths inside, each with a leading slash, if the job really made all of them."""
        if not self._is_really_there(place) or self._view.differs_in(place.slot):
            return None
        inside = []
        for name in self._view.listing(place.slot) if place.is_a(stat.S_IFDIR) else ():
            if (below := self._own_tree(self._view.entry(place.slot, name))) is None:
                return None
            inside += [f"/{name}{path}" for path in ["", *below]]
        return inside

    def _move_contents(self, call: Call, source: Place, target: Place) -> None:
        """Rename a folder file by file, so that no real folder ever goes by another name."""
        if not target.status:
            self.add(call, target, stat.S_IFDIR, os.mkdir)
            target = self._view.entry(*os.path.split(target.slot))
        old, new = os.fspath(source.location), os.fspath(target.location)
        for name in self._view.listing(old):
            self.rename(call, self._view.entry(old, name), self._view.entry(new, name))
        self.remove(source)

    def _publish(self, call: Call, source: Place, file: PrivateFile, target: Place) -> None:
        """Move a private file to a real name, where it appears whole."""
        draft = self._view.entry(target.folder, f"{MARKS}.{os.getpid()}.lock")
        mode = stat.S_IMODE(os.stat(file).st_mode)
        file.copy_to(
            self._make(call, draft, partial(os.open, draft.slot, os.O_WRONLY | _NEW, mode))
        )
        self._made.move(draft.slot, target.slot, [], self._lineage(call, target))
        self._view.put(target.slot, target.slot)
        self._view.put(source.slot, None)


def _kind_of(path: str) -> int | None:
    with suppress(OSError):
        return stat.S_IFMT(os.lstat(path).st_mode)
    return None
