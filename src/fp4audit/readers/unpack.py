"""Opens a file as a stream of its contents, whether it is plain or compressed."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from fp4audit import limits
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder
from fp4audit.readers.progress import Progress, ignore

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZIP_MAGIC = b"PK\x03\x04"
HEAD_BYTES = 1 << 16


@contextmanager
def open_contents(path: Path, progress: Progress = ignore) -> Iterator["Contents"]:
    """Opens a file unpacked. Whatever goes wrong as it is read becomes an InputError."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            size = os.fstat(file.fileno()).st_size
            magic = file.peek(8)
            packed = stack.enter_context(_Counter(file, lambda read: progress(read / max(size, 1))))
            unpack = next((by for start, by in _FORMATS.items() if magic.startswith(start)), None)
            if not (unpacked := unpack and unpack(packed)):
                yield Contents(packed, path if path.is_file() else None, size)
            else:
                limited = _Counter(
                    stack.enter_context(unpacked),
                    lambda read: require_modest_expansion(path, read, packed.count),
                )
                yield Contents(limited, None, size)
    except EOFError as error:
        raise InputError(f"{path}: the compressed file is cut short; copy it again") from error
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as e:
        raise InputError(f"{path}: the file cannot be unpacked: {e}") from e
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A temporary folder. Errors about a file in it name the user's file instead."""
    with scratch_folder() as folder:
        try:
            yield folder
        except InputError as error:
            inner = re.escape(str(folder)) + r"(/trace\.[\w-]+|/members)?"
            raise type(error)(re.sub(inner, lambda _: str(path), str(error))) from error


class Contents(io.BufferedReader):
    """A stream whose first bytes can be looked at before it is read."""

    def __init__(self, raw: "_Counter", plain_file: Path | None, size: int) -> None:
        super().__init__(raw, HEAD_BYTES)
        self.head = self.peek(HEAD_BYTES)
        self.encoding = json.detect_encoding(self.head)
        self.size = size  # as stored; 0 for a pipe
        self._plain_file = plain_file

    def as_file(self, target: Path) -> Path:
        """Puts the contents at `target`, for SQLite and nsys, which take no stream."""
        if self._plain_file:
            target.symlink_to(self._plain_file.absolute())
        else:
            with target.open("wb") as file:
                shutil.copyfileobj(self, file, 1 << 20)
        return target

    def text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self, self.encoding, errors="replace")


class _Counter(io.RawIOBase):
    """Passes a stream on, and tells `watch` how many bytes have been read."""

    def __init__(self, source: IO[bytes], watch: Callable[[int], None]) -> None:
        self._source, self._watch = source, watch
        self.count = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._source.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        self._watch(self.count)
        return len(data)


def require_modest_expansion(path: Path, unpacked: int, packed: int) -> None:
    ratio, least, most = limits.UNPACKED_RATIO, limits.UNPACKED_ALWAYS_BYTES, limits.UNPACKED_BYTES
    if unpacked > min(max(ratio * packed, least), most):
        raise InputError(
            f"{path}: unpacks past the limit of {ratio} times its size (at least "
            f"{limits.in_units(least)}, at most {limits.in_units(most)}). If you trust the file, "
            "unpack it yourself."
        )


def is_zipped_file(member: zipfile.ZipInfo) -> bool:
    return not (member.is_dir() or member.filename.startswith("__MACOSX/"))


def _only_member(file: _Counter) -> IO[bytes] | None:
    """Opens a zip archive's only file. One with several is rewound, and gives None."""
    try:
        archive = zipfile.ZipFile(cast(IO[bytes], file))
        members = list(filter(is_zipped_file, archive.infolist()))
        if len(members) == 1:
            return archive.open(members[0])
        file.seek(0)
        return None
    except (RuntimeError, ValueError) as error:  # a password, an unknown method, a bad offset
        raise zipfile.BadZipFile(error) from error


_FORMATS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    ZIP_MAGIC: _only_member,
}
