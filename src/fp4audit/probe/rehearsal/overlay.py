"""Diverts whatever Python code does to checkpoints into another folder.

The job can write, rename and read back its files as usual. Those that were there stay as they are.
"""

import builtins
import errno
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from os.path import lexists
from pathlib import Path
from typing import Any

from .checkpoint_files import CheckpointFiles, is_numbered
from .file_calls import inside, replace
from .listing import Listing

_READING = ("stat", "lstat", "access", "chmod", "utime", "listxattr")
# These keep the `open` that they found.
_OWN_OPENS = {"bz2": "_builtin_open", "tarfile": "bltn_open"}


class Overlay:
    def __init__(self, root: Path, on_save: Callable[[], None]) -> None:
        self._root, self._on_save = root, on_save
        self._files = CheckpointFiles(root.parent)
        # What the job takes for an earlier file that it has moved there, or for none.
        self._moved: dict[Path, Path | None] = {}
        self._has_root = functools.partial(os.access, str(root), os.F_OK)
        # Importing a framework makes tens of thousands of these calls.
        for name in _READING:
            replace(os, name, self._read, unless=self._is_empty)
        replace(os, "listdir", self._list, unless=self._is_empty)
        replace(os, "scandir", self._scan, unless=self._is_empty)
        for home, names, instead in (
            (io, ("open",), self._open),
            (os, ("open",), self._open_descriptor),
            (os, ("truncate",), self._truncate),
            (shutil, ("copyfile",), self._copy),
            (os, ("mkdir",), self._make_folder),
            (os, ("rename", "replace"), self._move),
            (os, ("link", "symlink"), self._link),
            (os, ("remove", "unlink"), self._remove),
            (os, ("rmdir",), self._remove_empty),
            (shutil, ("rmtree",), self._remove),
        ):
            for name in names:
                replace(home, name, instead)
        builtins.open = io.open
        for module in _OWN_OPENS.keys() & sys.modules.keys():
            setattr(sys.modules[module], _OWN_OPENS[module], io.open)

    @inside()
    def for_writing(self, file: Any, *, is_checkpoint: bool = False) -> Any:
        path, twin = self._both(file)
        is_in_twin = lexists(twin.parent) and not lexists(path.parent)
        is_moved = self._earlier(path) not in (path, None)
        is_wanted = is_checkpoint or is_in_twin or is_moved or self._files.may_be_one(path)
        if not (is_wanted and self._files.is_the_jobs(path, is_saved=is_checkpoint)):
            return str(twin) if lexists(twin) and not twin.is_dir() else file
        if is_checkpoint:
            self._files.note_save(path)
            self._on_save()
        twin.parent.mkdir(parents=True, exist_ok=True)
        return str(twin)

    @inside()
    def take(self, file: str) -> None:
        """A file that the job has opened turns out to be a checkpoint."""
        is_new = lexists(file) and not self._files.is_old(self._both(file)[0])
        if is_new and (place := self.for_writing(file, is_checkpoint=True)) is not file:
            _move_out(file, place)

    def _is_empty(self) -> bool:
        """Another process of the job may be the first to divert a file."""
        return not (self._moved or self._has_root())

    def _both(self, file: Any) -> tuple[Path, Path]:
        """The real path, and its twin here."""
        path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
        return Path(path), Path(f"{self._root}{path}")

    @inside()
    def for_reading(self, file: Any) -> Any:
        if self._is_empty():
            return file
        path, twin = self._both(file)
        if lexists(twin):
            return file if twin.is_dir() and path.is_dir() else str(twin)
        earlier = self._earlier(path)
        return file if earlier == path else str(earlier or twin)

    def _earlier(self, path: Path) -> Path | None:
        """Where what was not diverted really lies, after the job's moves and deletions."""
        top = next((each for each in (path, *path.parents) if each in self._moved), None)
        if top is None or (lexists(path) and not self._files.is_old(path)):
            return path
        source = self._moved[top]
        return source / path.relative_to(top) if source else None

    def _pretend(self, path: Path, source: Path | None) -> None:
        others = (item for item in list(self._moved.items()) if path not in item[0].parents)
        self._moved = {**dict(others), path: source}

    def _for_updating(self, file: Any) -> Any:
        earlier, place = self.for_reading(file), self.for_writing(file)
        if place is not file and lexists(earlier) and not lexists(place):
            shutil.copyfile(earlier, place)
        return place

    def _entries(self, folder: Any) -> dict[str, Path] | None:
        """Where each name really lies. None if they are just the real folder's."""
        path, twin = self._both(folder)
        if not (twin.is_dir() or any(path in each.parents for each in list(self._moved))):
            return None
        earlier = self._earlier(path)
        homes = [home for home in (path, earlier, twin) if home and home.is_dir()]
        found = {place.name: place for home in homes for place in home.iterdir()}
        for moved, source in list(self._moved.items()):
            if source and moved.parent == path and not lexists(twin / moved.name):
                found[moved.name] = source
        return {name: at for name, at in found.items() if lexists(self.for_reading(path / name))}

    def _list(self, original: Any, path: Any) -> Any:
        entries = self._entries(path)
        if entries is None:
            return original(self.for_reading(path))
        return [entry.name for entry in Listing(path, entries)]

    def _scan(self, original: Any, path: Any) -> Any:
        entries = self._entries(path)
        return original(self.for_reading(path)) if entries is None else Listing(path, entries)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # tempfile's, which chooses the file itself
            return original(file, mode, *args, **kwargs)
        find = self._for_updating if set(mode) & {"r", "a"} else self.for_writing
        return original(
            (find if mode.strip("rbt") else self.for_reading)(file), mode, *args, **kwargs
        )

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
        is_writing = flags & (os.O_TRUNC | os.O_CREAT)
        place = self.for_writing(path) if is_writing else self.for_reading(path)
        if (
            not is_writing
            and flags & (os.O_WRONLY | os.O_RDWR)
            and Path(os.fsdecode(place)).is_file()
        ):
            place = self._for_updating(path)
        return original(place, flags, *args, **kw)

    def _truncate(self, original: Any, path: Any, length: int) -> None:
        original(self._for_updating(path), length)

    def _copy(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        is_diverted = lexists(self._both(src)[1])
        original(self.for_reading(src), self.for_writing(dst, is_checkpoint=is_diverted), **kwargs)
        return dst

    def _read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.for_reading(path), *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Even an empty step-10 would be taken for the latest checkpoint."""
        real, twin = self._both(path)
        is_in_twin = lexists(twin.parent) and not lexists(real.parent)
        is_diverted = (is_numbered(real) or is_in_twin) and not lexists(real)
        if lexists(real) and not lexists(self.for_reading(path)):  # the job has cleared it away
            twin.mkdir(parents=True)
            return
        original(self.for_writing(path) if is_diverted else path, *args, **kwargs)

    def _move(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        real, twin = self._both(src)
        is_old, earlier = self._files.is_old(real), self._earlier(real)
        if lexists(twin):
            if real.is_dir() and not is_old:  # it was made for the save
                _move_out(real, twin)
            shutil.move(twin, self.for_writing(dst, is_checkpoint=True))
        elif is_old or earlier != real:
            os.lstat(self.for_reading(src))  # it may have gone already
            self._keep_place(dst, earlier or real)
        elif (place := self.for_writing(dst)) is not dst:
            _move_out(real, place)
        else:
            original(src, dst, **kwargs)
        if is_old or earlier != real:
            self._pretend(self._both(dst)[0], earlier)
            self._pretend(real, None)

    def _keep_place(self, file: Any, earlier: Path) -> None:
        """An empty twin would hide a file. So only a folder gets one."""
        twin = self._both(file)[1]
        (twin if earlier.is_dir() else twin.parent).mkdir(parents=True, exist_ok=True)
        if not earlier.is_dir():
            twin.unlink(missing_ok=True)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        target = self._both(dst)[0].parent / os.fsdecode(src)
        place = self.for_writing(dst, is_checkpoint=self.for_reading(target) is not target)
        original(self.for_reading(src), place, *args, **kwargs)

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        real, twin = self._both(path)
        if is_diverted := lexists(twin):
            original(twin, *args, **kwargs)
        if self._files.is_old(real) or self._earlier(real) != real:
            self._pretend(real, None)
        elif lexists(real) or not is_diverted:
            original(path, *args, **kwargs)

    def _remove_empty(self, original: Any, path: Any, **kwargs: Any) -> None:
        if self._list(os.listdir, path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        self._remove(original, path, **kwargs)


def _move_out(real: Any, place: Any) -> None:
    """A folder is merged with what has been diverted from it."""
    if Path(real).is_dir() and not Path(real).is_symlink():
        shutil.copytree(real, place, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(real)
    else:
        shutil.move(real, place)
