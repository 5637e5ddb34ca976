"""Tells, without reading them whole, which files and folders may hold something to judge."""

import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fp4audit.audit import store
from fp4audit.capture.destinations import begins_like_an_audit, head_of
from fp4audit.capture.run_folder import KEPT_SUFFIX, MANIFEST
from fp4audit.errors import InputError
from fp4audit.readers.formats import Format, detect
from fp4audit.readers.unpack import ZIP_MAGIC, open_contents

PACKED = {".gz", ".xz", ".bz2", ".zst", ".zip", ".tar", ".tgz"}
# A file so named must be readable: skipping it could hide a rank.
_EVIDENCE = {store.SUFFIX, ".sqlite", ".nsys-rep", ".qdstrm", ".qdrep", KEPT_SUFFIX}
_CHECKPOINTS = {".pt", ".pth", ".ckpt", ".bin", ".npz", ".distcp", ".safetensors", ".nemo"}
_MOST_LOOKED_AT = 1000  # in a subfolder, which may hold a data set
_MOST_MEMBERS_LOOKED_AT = 20
_TABLES = (Format.SUMMARY, Format.PROFILER_TABLE)
_MARKS = {Format.JSON: b'"traceEvents"', Format.TEXT: b"[cublasLt]"}


def has_name_of_evidence(path: Path) -> bool:
    return path.name == MANIFEST or bool(_EVIDENCE.intersection(path.suffixes))


def is_checkpoint(path: Path) -> bool:
    """Whether a file is a checkpoint. Many are archives, and too large to unpack for a look."""
    return path.suffix in _CHECKPOINTS and path.is_file() and not _begins_like_evidence(path)


def holds_evidence(path: Path, is_named_so: Callable[[str], bool]) -> bool:
    """Whether a file, or one of a folder's, is named like evidence or begins like it."""
    for file in islice(_files(path), _MOST_LOOKED_AT):
        if is_named_so(file.name) or _begins_like_evidence(file):
            return True
        inside = islice(members(file), _MOST_MEMBERS_LOOKED_AT) if file.suffix in PACKED else ()
        if any(map(is_named_so, inside)):
            return True
    return False


def members(path: Path) -> Iterator[str]:
    """The names in an archive, as far as they can be read."""
    with suppress(tarfile.TarError, zipfile.BadZipFile, InputError, OSError):
        if head_of(path).startswith(ZIP_MAGIC):
            with zipfile.ZipFile(path) as zipped:
                yield from zipped.namelist()
        elif path.is_file():
            with open_contents(path) as contents, tarfile.open(None, "r|", contents) as archive:
                yield from (member.name for member in archive)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(folder, name) for name in (*names, *subfolders))


def _begins_like_evidence(path: Path) -> bool:
    with suppress(InputError):
        if path.is_file():
            with open_contents(path) as contents:
                if (format_ := detect(contents)) in _MARKS:
                    return _MARKS[format_] in contents.head
                return format_ in (Format.NSYS_REPORT, *_TABLES) or begins_like_an_audit(
                    contents.head
                )
    return False
