"""Keeps changes from fsspec's remote file systems, in local copies that the job can read back."""

import errno
import functools
import inspect
import io
import os
import posixpath
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path
from typing import Any

from ..events import SkippedSave
from ..folders import DIVERTED
from ..patching import substitute
from ..record import Record

# Of a larger file only the size is kept.
LARGEST_BYTES = 2**30
# These stay on this machine, or hand their work to another file system.
_LOCAL = {"file", "local", "memory"}
_WRAPPERS = {"dir", "zip", "generic", "asyncwrapper", "simplecache", "filecache", "blockcache"}
_CHANGING = """pipe pipe_file put put_file touch rm rm_file rmdir mv mv_file copy cp_file mkdir
    makedirs""".split()  # noqa: SIM905
_READING = """info exists lexists isdir isfile size modified ls walk find glob du cat cat_file get
    get_file""".split()  # noqa: SIM905
_VIEW = "_fp4audit_view"


def is_remote(place: object) -> bool:
    protocol, found, _ = str(place).partition("://")
    return bool(found) and protocol not in _LOCAL


def copy_of(run_folder: Path, path: str) -> Path:
    inside = posixpath.normpath("/" + path.rpartition("://")[2]).lstrip("/")
    return run_folder / DIVERTED / "remote" / inside


def keep_local(record: Record) -> None:
    removed: dict[type, set[str]] = {}

    def making(make: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        system = make(kind, *args, **kwargs)
        protocols = set(kind.protocol) if isinstance(kind.protocol, tuple) else {kind.protocol}
        if not (protocols & (_LOCAL | _WRAPPERS) or _VIEW in vars(system)):
            _divert(system, _view_class()(system, record, removed.setdefault(kind, set())))
        return system

    # Every file system comes from one of these metaclasses.
    substitute("fsspec.spec:_Cached.__call__", making)
    substitute("huggingface_hub.hf_file_system:_Cached.__call__", making)


def _divert(system: Any, view: Any) -> None:
    """What the job has not changed is read as ever, at the file system's own speed."""

    def reading(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("path", kwargs.get("rpath", ""))
        return (getattr(view, name) if view.differs_at(path) else original)(*args, **kwargs)

    def opening(name: str, original: Any, /, path: Any, mode: str = "rb", *a: Any, **k: Any) -> Any:
        if mode.strip("rbt"):
            return getattr(view, name)(path, mode, *a, **k)
        return reading(name, original, path, mode, *a, **k)

    setattr(system, _VIEW, view)
    for instead, names in ((reading, _READING), (opening, ("open", "_open"))):
        for name in names:
            setattr(system, name, functools.partial(instead, name, getattr(system, name)))
    for name in _CHANGING:
        setattr(system, name, getattr(view, name))
        if inspect.iscoroutinefunction(getattr(system, f"_{name}", None)):
            setattr(system, f"_{name}", _as_coroutine(getattr(view, name)))


def _as_coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    async def in_a_thread(*args: Any, **kwargs: Any) -> Any:
        return await import_module("asyncio").to_thread(function, *args, **kwargs)

    return in_a_thread


@functools.cache
def _view_class() -> Any:
    """fsspec builds all its other methods on those of `_View`."""
    return type("View", (_View, sys.modules["fsspec.spec"].AbstractFileSystem), {})


class _View:
    """A remote file system as it would be after the job's changes."""

    cachable, protocol = False, "local"

    def __init__(self, system: Any, record: Record, removed: set[str]) -> None:
        super().__init__()
        self._record, self._removed = record, removed
        self._real = object.__new__(type(system))  # a twin whose methods stay as they are
        vars(self._real).update(vars(system))
        self._strip_protocol, self._parent = system._strip_protocol, system._parent

    def differs_at(self, paths: Any) -> bool:
        if isinstance(paths, list | tuple):
            return any(map(self.differs_at, paths))
        path = re.sub(r"[^/]*[*?[].*", "", self._strip_protocol(paths))
        return os.path.lexists(self._copy(path)) or self._is_removed(path)

    def _copy(self, path: Any) -> Path:
        return copy_of(self._record.folder, self._strip_protocol(path))

    def _is_removed(self, path: str) -> bool:
        return any(f"{path}/".startswith(each) for each in tuple(self._removed))

    def _still_real(self, path: Any) -> str:
        if self._is_removed(path := self._strip_protocol(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return str(path)

    def _changing(self, path: Any) -> Path:
        protocol = self._real.protocol
        name = protocol if isinstance(protocol, str) else protocol[0]
        self._record.write(SkippedSave(f"files on {name}://"))
        (copy := self._copy(path)).parent.mkdir(parents=True, exist_ok=True)
        return copy

    def info(self, path: Any, **_: Any) -> Any:
        if not (copy := self._copy(path)).exists():
            return self._real.info(self._still_real(path))
        kind, size = ("directory", 0) if copy.is_dir() else ("file", copy.stat().st_size)
        return {"name": self._strip_protocol(path).rstrip("/"), "type": kind, "size": size}

    def modified(self, path: Any) -> Any:
        if not (copy := self._copy(path)).exists():
            return self._real.modified(self._still_real(path))
        return datetime.fromtimestamp(copy.stat().st_mtime, timezone.utc)

    def ls(self, path: Any, detail: bool | None = None, **_: Any) -> Any:
        copy, folder = self._copy(path), self._strip_protocol(path).rstrip("/")
        entries = [self.info(path)] if copy.is_file() else []
        with suppress(*[OSError] if copy.exists() else []):
            real = self._real.ls(self._still_real(path), detail=True)
            entries = [each for each in real if not self._is_removed(each["name"])] + entries
        if copy.is_dir():
            entries += [self.info(f"{folder}/{each.name}") for each in copy.iterdir()]
        found = dict(sorted({each["name"].rstrip("/"): each for each in entries}.items()))
        if detail is None:  # file systems differ in this
            default = inspect.signature(self._real.ls).parameters.get("detail")
            detail = default is not None and default.default is True
        return list(found.values() if detail else found)

    def _open(self, path: Any, mode: str = "rb", *_: Any, **__: Any) -> Any:
        if not mode.strip("rb"):
            if not (copy := self._copy(path)).is_file():
                return self._real.open(self._still_real(path), "rb")
            if copy.stat().st_size > LARGEST_BYTES:
                raise OSError(f"fp4audit kept no copy of {path}, which is over 1 GiB")
            return copy.open("rb")
        view: Any = self
        copy = self._changing(path)
        if "x" in mode and view.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if mode[0] in "ar" and not copy.exists() and view.exists(path):
            self.cp_file(path, path)
        file = _Capped(copy, "r+" if mode[0] in "ar" and copy.exists() else "w+")
        file.seek(0, os.SEEK_END if "a" in mode else os.SEEK_SET)
        return io.BufferedRandom(file)

    def cp_file(self, path1: Any, path2: Any, **_: Any) -> None:
        if (source := self.info(path1))["type"] == "directory":
            self.makedirs(path2)
        elif source["size"] > LARGEST_BYTES:
            with self._changing(path2).open("wb") as file:
                file.truncate(source["size"])
        else:
            with self._open(path1) as earlier:
                self._changing(path2).write_bytes(earlier.read())

    def mv_file(self, path1: Any, path2: Any, **_: Any) -> None:
        self.cp_file(path1, path2)
        self.rm_file(path1)

    def rm_file(self, path: Any, **_: Any) -> None:
        if (copy := self._changing(path)).is_dir():
            shutil.rmtree(copy)
        copy.unlink(missing_ok=True)
        self._removed.add(self._strip_protocol(path).rstrip("/") + "/")

    def rmdir(self, path: Any) -> None:
        if self.ls(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self.rm_file(path)

    def makedirs(self, path: Any, *_: Any, **__: Any) -> None:
        self._changing(path).mkdir(exist_ok=True)

    mkdir = makedirs


class _Capped(io.FileIO):
    def write(self, data: Any, /) -> int:
        size = memoryview(data).nbytes
        if self.tell() + size <= LARGEST_BYTES:
            return super().write(data)
        self.truncate(self.seek(size, os.SEEK_CUR))
        return size
