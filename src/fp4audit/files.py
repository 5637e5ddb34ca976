"""Writes a file whole or not at all, and lends temporary folders that are always removed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL = ".fp4audit-{}.partial"
PARTIAL_NAMES = _PARTIAL.format("*")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = tempfile.TemporaryDirectory(prefix="fp4audit-", ignore_cleanup_errors=True)
    try:
        yield Path(folder.name)
    finally:
        try:
            folder.cleanup()
        except KeyboardInterrupt:  # removing gigabytes takes long enough to be interrupted
            folder.cleanup()
            raise


@contextmanager
def written_whole(path: Path, *, private: bool = False) -> Iterator[Path]:
    """An empty file to write, which takes the place of `path` if the block ends well.

    A link is followed. A private file is its owner's alone; any other keeps the permissions of
    the one that it replaces. A device or a pipe is given the finished bytes.
    """
    target = Path(os.path.realpath(path))
    if path.exists() and not _can_be_renamed_over(target):
        with scratch_folder() as scratch:
            (draft := scratch / "draft").touch()
            yield draft
            with draft.open("rb") as source, path.open("wb") as file:
                if private and path.is_file():
                    path.chmod(0o600)
                shutil.copyfileobj(source, file)
        return
    draft = partial_beside(target)
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        if not private:
            with suppress(OSError):  # nothing is there, or a mounted bucket has no modes
                shutil.copymode(target, draft)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # NFS tells of a full disk no sooner
        shutil.move(draft, target)  # which copies onto a file that is mounted into a container
    finally:
        draft.unlink(missing_ok=True)


def partial_beside(path: Path) -> Path:
    """A name for what is not finished. Nodes that share a folder may have equal pids."""
    return path.with_name(_PARTIAL.format(os.urandom(8).hex()))


def _can_be_renamed_over(path: Path) -> bool:
    return path.is_file() and os.access(path.parent, os.W_OK)
