"""Reads a folder or an archive, so that nothing in it is left out in silence."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from fp4audit import limits
from fp4audit.audit import store
from fp4audit.audit.model import Audit, Gap, Note
from fp4audit.capture.earlier import EARLIER
from fp4audit.capture.meeting import MEETING
from fp4audit.capture.run_folder import KEPT_SUFFIX, LOG_SUFFIX, is_run_folder
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.files import PARTIAL_NAMES
from fp4audit.loading import evidence_files
from fp4audit.loading.evidence_files import PACKED
from fp4audit.loading.sources import Loader, Part
from fp4audit.readers.formats import Format
from fp4audit.wording import some

_COPYING_S = 1.0
_MOST_NAMED = 12
# What macOS keeps of a file's attributes, a deleted file on NFS, and an output that was cut off.
_REMAINS = ("._*", ".nfs*", PARTIAL_NAMES)
_UNRELATED, _STALE, _REPEATED = "no trace or log", "older than its report", "read in another form"
_SUBFOLDER, _REPLACED = "a subfolder", "of a run that a later check replaced"


def newer_report(export: Path) -> Path | None:
    """The nsys report beside an export, if it was recorded again since."""
    if export.suffix != ".sqlite" or not export.is_file():
        return None
    report = export.with_suffix(".nsys-rep")
    is_newer = report.is_file() and report.stat().st_mtime > export.stat().st_mtime + _COPYING_S
    return report if is_newer else None


@dataclass
class LeftOut:
    """The names of what a job's folders and archives hold and was not read."""

    by_reason: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    evidence: list[str] = field(default_factory=list)

    def remarks(self, job: Audit) -> Iterator[Gap | Note]:
        for reason, names in self.by_reason.items():
            yield Note(f"Skipped, as {reason}: {some(names, _MOST_NAMED)}.")
        if self.evidence:
            unread = some(self.evidence, _MOST_NAMED)
            message = f"Subfolders or hidden files with traces or audits were not read: {unread}."
            advice = "Name them too, or name only the files that are meant."
            # A job that states its size shows by itself whether a rank is missing.
            yield Note(message) if job.run.world_size else Gap(message, advice)


def read_path(path: Path, loader: Loader, left_out: LeftOut) -> Iterator[Part]:
    """Reads a file, a run, an archive or a folder."""
    if path.is_dir() and not is_run_folder(path):
        return _Folder(path, loader, left_out).parts()
    return iter(_read_file(path, path.name, loader, left_out, depth=0))


def _read_file(path: Path, name: str, loader: Loader, left_out: LeftOut, depth: int) -> list[Part]:
    def read_members(folder: Path) -> list[Part]:
        limits.require_at_most(depth + 1, limits.ARCHIVE_DEPTH, f"{path}: archives in archives")
        if is_run_folder(folder):
            return [part._replace(path=path) for part in loader.load(folder, read_members)]
        members = _Folder(folder, loader, left_out, f"{name}/", depth + 1).parts()
        # A run is known by its archive's name, and any other member by its own.
        return [
            part._replace(path=path / part.path.relative_to(folder))
            if part.format is not Format.TAR
            else part._replace(path=path)
            for part in members
        ]

    return loader.load(path, read_members)


@dataclass
class _Folder:
    path: Path
    loader: Loader
    left_out: LeftOut
    prefix: str = ""  # of its files' names in a remark
    depth: int = 0  # how many archives it is in
    _read: list[Part] = field(default_factory=list)
    _holder_of_rank: dict[int, Audit] = field(default_factory=dict)
    _unreadable: dict[Path, InputError] = field(default_factory=dict)
    _passed_over: list[Path] = field(default_factory=list)  # subfolders and hidden files

    def parts(self) -> Iterator[Part]:
        """Reads the folder, plain audits first, so that a packed copy of one is known as such."""
        entries = sorted(self._entries(self.path), key=lambda p: (p.suffix != store.SUFFIX, p))
        for path in self.loader.ahead(filter(self._is_wanted, entries)):
            for part in self._load(path):
                if part.format is Format.PROFILER_TABLE and self._has_probed_audit():
                    self._skip(path, _REPEATED)
                elif path.suffix != store.SUFFIX and self._was_replaced(part):
                    self._skip(path, _REPLACED)
                else:
                    self._read.append(part)
                    yield self._without_repeated_ranks(part)
        for path, error in self._unreadable.items():
            if self._may_hide_a_rank(path, error):
                raise error
        if not self._read:
            raise self._nothing_to_judge()
        for path in self._unreadable:
            self._skip(path, _UNRELATED)
        for path in self._passed_over:
            if evidence_files.holds_evidence(path, self._is_named_like_evidence):
                self.left_out.evidence.append(self._name(path))
            else:
                self._skip(path, _SUBFOLDER if path.is_dir() else _UNRELATED)

    def _entries(self, folder: Path) -> Iterator[Path]:
        """Lists a folder. In an archive, which the user cannot enter, subfolders count too."""
        for path in folder.iterdir():
            is_entered = self.depth and path.is_dir() and not path.is_symlink()
            if is_entered and not (_is_hidden(path) or is_run_folder(path) or _is_companion(path)):
                yield from self._entries(path)
            else:
                yield path

    def _name(self, path: Path) -> str:
        return f"{self.prefix}{path.relative_to(self.path)}"

    def _skip(self, path: Path, reason: str) -> None:
        self.left_out.by_reason[reason].append(self._name(path))

    def _is_wanted(self, path: Path) -> bool:
        if _is_companion(path) or path.name.startswith(MEETING):
            return False
        if reason := _reason_to_skip(path):
            self._skip(path, reason)
            return False
        if self.depth and path.is_symlink() and path.is_file():  # it leads to another member
            inside = path.resolve().relative_to(self.path.resolve())
            if not any(part.startswith(".") for part in inside.parts):
                self._skip(path, _REPEATED)
                return False
        is_subfolder = path.is_dir() and not (os.access(path, os.X_OK) and is_run_folder(path))
        if is_subfolder or _is_hidden(path):
            self._passed_over.append(path)
            return False
        return True

    def _load(self, path: Path) -> list[Part]:
        try:
            return _read_file(path, self._name(path), self.loader, self.left_out, self.depth)
        except InputError as error:
            self._unreadable[path] = error
            return []

    def _has_probed_audit(self) -> bool:
        return any(other.audit.run.is_probed for other in self._read)

    def _was_replaced(self, part: Part) -> bool:
        """Whether this is the kept or packed run of an audit that `check` has set aside."""
        if not part.is_saved:
            return False
        for path in self.path.glob(f"{EARLIER}/*/*{store.SUFFIX}"):
            with suppress(InputError):
                earlier, run = store.load(path).run, part.audit.run
                if (earlier.created, earlier.command) == (run.created, run.command):
                    return True
        return False

    def _without_repeated_ranks(self, part: Part) -> Part:
        """Drops the ranks that a copy of an audit, or a merge saved beside its parts, repeats."""
        if not part.is_saved:
            return part
        audit, repeated = part.audit, set()
        for rank in (each.rank for each in audit.ranks):
            holder = self._holder_of_rank.setdefault(rank, audit)
            if holder is not audit and _recording(holder, rank) == _recording(audit, rank):
                repeated.add(rank)
        if not repeated:
            return part
        audit = replace(audit)
        for table in store.TABLES:
            rows = getattr(audit, table)
            setattr(audit, table, [r for r in rows if getattr(r, "rank", None) not in repeated])
        return part._replace(audit=audit)

    def _nothing_to_judge(self) -> InputError:
        inside = [self._name(path) for path in self._passed_over if path.name != EARLIER]
        hint = f" Not read: {some(inside)}." if inside else ""
        if self.left_out.by_reason.get(_REPLACED) or (self.path / EARLIER).exists():
            hint += f" The last check saved no audit; earlier ones are in {EARLIER}."
        kind = "archive" if self.depth else "folder"
        message = f"{self.path}: the {kind} holds no {store.SUFFIX} files, runs, traces or logs."
        return UnrelatedFileError(message + hint)

    def _may_hide_a_rank(self, path: Path, error: InputError) -> bool:
        is_damaged = path.exists() and not isinstance(error, UnrelatedFileError)
        if any(part.is_saved for part in self._read):  # nothing else is judged with audits
            is_damaged &= path.is_dir() or path.suffix in PACKED
        if is_damaged or self._is_named_like_evidence(path.name):
            return True
        if not path.is_file():
            return False
        if not path.stat().st_size:
            return path.suffix in PACKED or any(path.suffix == p.suffix for p in self._traces())
        is_sibling = any(_pattern(path) == _pattern(part.path) for part in self._read)
        if is_sibling and _is_zeroed(path):
            return True
        return any(map(self._is_named_like_evidence, evidence_files.members(path)))

    def _is_named_like_evidence(self, name: str) -> bool:
        path = Path(name)
        if evidence_files.has_name_of_evidence(path):
            return True
        return any(_pattern(path) == _pattern(trace) for trace in self._traces())

    def _traces(self) -> Iterator[Path]:
        """The traces that were read. Logs do not count: a launcher's is often empty."""
        texts = (Format.TEXT, Format.PROFILER_TABLE)
        logs = (".log", ".out", ".err")
        paths = (part.path for part in self._read if part.format not in texts)
        return (path for path in paths if path.suffix not in logs)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _is_companion(path: Path) -> bool:
    """Whether this is the log or the run beside an audit, which has all that they tell."""
    suffix = KEPT_SUFFIX if path.is_dir() else LOG_SUFFIX
    audit = path.with_name(path.name.removesuffix(suffix) + store.SUFFIX)
    return path.name.endswith(suffix) and audit.is_file()


def _reason_to_skip(path: Path) -> str | None:
    if path.name == EARLIER:
        return _REPLACED
    if newer_report(path):
        return _STALE
    # An export spares the time, and the nsys, that its report would need.
    export = path.with_suffix(".sqlite")
    if path.suffix == ".nsys-rep" and export.is_file() and not newer_report(export):
        return _REPEATED
    is_special = path.exists() and not (path.is_file() or path.is_dir())  # a pipe would never end
    is_remnant = any(fnmatch(path.name, pattern) for pattern in _REMAINS)
    is_orphaned_log = path.name.endswith(LOG_SUFFIX)
    if is_special or is_remnant or is_orphaned_log or evidence_files.is_checkpoint(path):
        return _UNRELATED
    return None


def _pattern(path: Path) -> str:
    """What the files of a job's ranks share: all but their numbers and their packing."""
    return re.sub(r"\d+", "0", path.stem if path.suffix in PACKED else path.name)


def _is_zeroed(path: Path) -> bool:
    """Whether a file begins with zeros, as a node that went down leaves one that it was writing."""
    with path.open("rb") as file:
        return not any(file.read(512))


def _recording(audit: Audit, rank: int) -> object:
    """What two audits share only if they are of one recording of this rank."""
    return (
        [each.window_us for each in audit.ranks if each.rank == rank],
        [(step.step, step.duration_us) for step in audit.steps if step.rank == rank],
        {(gemm.module, gemm.pass_, gemm.executed) for gemm in audit.gemms if gemm.rank == rank},
    )
