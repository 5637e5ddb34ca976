"""A file without a name, which the kernel removes however the supervisor ends."""

import os
import shutil
from pathlib import Path

_PIECE_BYTES = 1 << 20


class PrivateFile:
    """It lasts while the view refers to it, or the job has it open."""

    def __init__(self, path: str) -> None:
        """Takes hold of the file at `path`, which the caller then removes or closes."""
        # For reading only, or it could not be executed.
        self._descriptor = os.open(path, os.O_RDONLY)
        self._beginning: tuple[str, int] | None = None

    def __fspath__(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def begin_with(self, original: str, status: os.stat_result) -> None:
        """Stand for a copy of `original`. Its contents are fetched only once they are needed."""
        os.truncate(self, status.st_size)
        os.utime(self, ns=(status.st_atime_ns, status.st_mtime_ns))
        self._beginning = original, status.st_size

    def open(self, flags: int) -> int:
        if flags & os.O_TRUNC:
            self._beginning = None
        if not (flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY):
            self._fetch_beginning()
        return os.open(self, flags & ~(os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW))

    def copy_to(self, descriptor: int) -> None:
        with open(self.open(os.O_RDONLY), "rb") as source, open(descriptor, "wb") as target:
            shutil.copyfileobj(source, target, _PIECE_BYTES)

    def _fetch_beginning(self) -> None:
        if self._beginning is None:
            return
        (original, left), status = self._beginning, Path(self).stat()
        os.chmod(self, 0o600)
        with Path(original).open("rb") as source, Path(self).open("r+b") as target:
            # Another job may have appended to the original since.
            while piece := source.read(min(left, _PIECE_BYTES)):
                left -= target.write(piece)
        os.chmod(self, status.st_mode)
        os.utime(self, ns=(status.st_atime_ns, status.st_mtime_ns))
        self._beginning = None
