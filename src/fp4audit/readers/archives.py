"""Unpacks a tar or zip archive into a temporary folder. No member is dropped, and none escapes."""

import os
import posixpath
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from fp4audit import limits
from fp4audit.errors import InputError
from fp4audit.readers.formats import Format, detect
from fp4audit.readers.unpack import Contents, is_zipped_file, require_modest_expansion, scratch_for

_CHUNK = 1 << 20


@contextmanager
def unpacked(path: Path, contents: Contents) -> Iterator[Path]:
    """Lends a temporary folder with the members of a tar or zip archive."""
    with scratch_for(path) as scratch:
        (folder := scratch / "members").mkdir()
        unpacker = _Unpacker(path, contents, folder)
        try:
            if detect(contents) is Format.ZIP:
                unpacker.unzip(contents.as_file(scratch / "archive"))
            else:
                unpacker.untar()
        except tarfile.TarError as error:
            raise InputError(f"{path}: the tar archive is cut short or damaged: {error}") from error
        yield folder


class _Unpacker:
    def __init__(self, path: Path, contents: Contents, folder: Path) -> None:
        self._path, self._contents, self._folder = path, contents, folder
        self._members = self._bytes = 0

    def untar(self) -> None:
        links, packed = {}, self._contents.size or limits.UNPACKED_BYTES  # a pipe has no size
        with tarfile.open(fileobj=self._contents, mode="r|") as archive:
            for member in archive:
                self._count(0 if member.isdir() else member.size, packed)
                if member.isfile() and (source := archive.extractfile(member)):
                    self._write(member.name, source)
                    with suppress(OverflowError):  # an export may be older than its report
                        os.utime(self._place(member.name), (member.mtime, member.mtime))
                elif not member.isdir():
                    start = posixpath.dirname(member.name) if member.issym() else ""
                    leads_to = posixpath.normpath(posixpath.join(start, member.linkname))
                    links[member.name] = self._place(leads_to)
            # tarfile takes a damaged header, or the lack of one, for the archive's end.
            padding = 0
            while rest := archive.fileobj.read(_CHUNK):
                padding += len(rest)
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("more follows its end")
            if not padding:
                raise tarfile.ReadError("its end is missing")
        for name, target in links.items():  # last, so that nothing is written through one
            self._new(name).symlink_to(target)

    def unzip(self, file: Path) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    self._count(member.file_size, file.stat().st_size)
                    if is_zipped_file(member):
                        with archive.open(member) as source:
                            self._write(member.filename, source)
        except (RuntimeError, ValueError) as error:  # a password, an unknown method, a bad offset
            raise zipfile.BadZipFile(error) from error

    def _count(self, size: int, packed: int) -> None:
        """Holds members to the limits by their stated sizes: a sparse one takes no room packed."""
        self._members, self._bytes = self._members + 1, self._bytes + size
        limits.require_at_most(self._members, limits.ARCHIVE_MEMBERS, f"{self._path}: members")
        require_modest_expansion(self._path, self._bytes, packed)

    def _write(self, name: str, source: IO[bytes]) -> None:
        with self._new(name).open("wb") as file:
            shutil.copyfileobj(source, file, _CHUNK)

    def _new(self, name: str) -> Path:
        if os.path.lexists(target := self._place(name)):
            raise InputError(f"{self._path}: it holds {name} twice; unpack the one that is meant")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _place(self, name: str) -> Path:
        return self._folder.joinpath(*(p for p in PurePosixPath(name).parts if p.strip("./")))
