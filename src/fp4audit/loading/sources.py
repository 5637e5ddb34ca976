"""Turns one file or run folder, of whichever format, into an audit.

Readers of traces are imported where they are used: saved audits need neither them nor numpy.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fp4audit.attribution.from_text import PROFILER_TABLE, SUMMARY, audit_log, audit_summary
from fp4audit.audit import store
from fp4audit.audit.model import Audit
from fp4audit.capture import nsys
from fp4audit.capture.destinations import begins_like_an_audit
from fp4audit.capture.run_folder import is_run_folder
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.signatures import apply_signatures
from fp4audit.readers import kernel_summary, logs, profiler_table
from fp4audit.readers.formats import Format, detect
from fp4audit.readers.progress import Begin
from fp4audit.readers.unpack import HEAD_BYTES, Contents, open_contents, scratch_for

_READABLE = (
    "fp4audit reads audits, kept runs, nsys reports and their SQLite exports, PyTorch profiler "
    "traces and tables with CUDA times, `nsys stats` kernel summaries, and the logs of cuBLASLt "
    "and Transformer Engine"
)
_REFUSALS = {
    Format.EMPTY: "the file is empty",
    Format.BINARY: f"not a known format; {_READABLE}",
}


class Part(NamedTuple):
    """What one file adds to a job."""

    path: Path
    format: Format
    audit: Audit
    is_saved: bool = False  # an audit file or a run, which is complete as it is
    rank: int | None = None  # of a trace that says which rank of its job it is


@dataclass(frozen=True)
class Loader:
    classifier: Classifier
    nsys_path: Path | None
    begin: Begin
    _begun: dict[Path, Callable[[], Audit]] = field(default_factory=dict)

    def ahead(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Passes on paths to load. An audit waits until the next is being read, on another core."""
        with ExitStack() as of_last:
            last: list[Path] = []
            for path in paths:
                with of_last.pop_all():
                    is_begun = self._begin_audit(path, of_last)
                    yield from last
                last = [path] if is_begun else []
                if not is_begun:
                    yield path
            yield from last

    def _begin_audit(self, path: Path, stack: ExitStack) -> bool:
        with suppress(InputError, OSError):  # `load` will say what is wrong, in its turn
            if path.suffix == store.SUFFIX and path.is_file():
                with path.open("rb") as file:
                    head = file.read(HEAD_BYTES)
                if begins_like_an_audit(head):
                    self._begun[path] = stack.enter_context(store.loading(path))
        return path in self._begun

    def load(self, path: Path, read_members: Callable[[Path], list[Part]]) -> list[Part]:
        """Reads a file into parts, one for each table of a text. `read_members` reads archives."""
        try:
            return self._load(path, read_members)
        except MemoryError:
            pass  # leaving the handler frees what was read
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from error
        raise InputError(f"{path}: too large for the memory that is left")

    def _load(self, path: Path, read_members: Callable[[Path], list[Part]]) -> list[Part]:
        advance = self.begin(f"reading {path.name}")
        if finish := self._begun.pop(path, None):
            return [self._saved(path, finish())]
        if is_run_folder(path):
            from fp4audit.attribution.from_run import audit_run

            return [Part(path, Format.TAR, audit_run(path, self.classifier), is_saved=True)]
        with open_contents(path, advance) as contents:
            format_ = detect(contents)
            if format_ in (Format.TEXT, Format.SUMMARY, Format.PROFILER_TABLE):
                return self._text(path, contents, format_)
            if format_ not in (Format.TAR, Format.ZIP):
                return [self._file(path, contents, format_)]
            from fp4audit.readers.archives import unpacked

            with unpacked(path, contents) as folder:
                return read_members(folder)

    def _file(self, path: Path, contents: Contents, format_: Format) -> Part:
        if format_ in _REFUSALS:
            raise UnrelatedFileError(f"{path}: {_REFUSALS[format_]}")
        if format_ is Format.SQLITE and begins_like_an_audit(contents.head):
            with scratch_for(path) as scratch:
                return self._saved(path, store.load(contents.as_file(scratch / "trace.sqlite")))
        return self._trace(path, contents, format_)

    def _saved(self, path: Path, audit: Audit) -> Part:
        apply_signatures(audit, self.classifier)
        return Part(path, Format.SQLITE, audit, is_saved=True)

    def _trace(self, path: Path, contents: Contents, format_: Format) -> Part:
        from fp4audit.attribution.from_trace import audit_trace
        from fp4audit.readers import kineto, nsys_sqlite

        if format_ is Format.JSON:
            trace = kineto.parse(path, contents.text())
        else:
            with scratch_for(path) as scratch:
                # nsys goes by the suffix, and would write its export beside the report.
                file, export = scratch / f"trace.{format_.value}", scratch / "trace.sqlite"
                if contents.as_file(file) != export:
                    self.begin(f"exporting {path.name} with nsys")
                    nsys.export(self.nsys_path, file, export)
                trace = nsys_sqlite.read(export, self.begin(f"reading {path.name}"))
        self.begin(f"attributing {len(trace.kernels):,} kernels")
        audit = audit_trace(trace, "kineto" if format_ is Format.JSON else "nsys", self.classifier)
        return Part(path, format_, audit, rank=trace.rank)

    def _tables(self, path: Path, contents: Contents, format_: Format) -> list[Part]:
        if format_ is Format.SUMMARY:
            tables, source = [kernel_summary.parse(path, contents.text())], SUMMARY
        else:
            tables, source = profiler_table.parse(path, contents.text()), PROFILER_TABLE
        return [Part(path, format_, audit_summary(t, self.classifier, source)) for t in tables]

    def _text(self, path: Path, contents: Contents, format_: Format) -> list[Part]:
        """Reads a text, twice if it holds both a log and a table, as a job's output may."""
        if format_ is Format.TEXT:
            log, parts = logs.parse(path, contents.text()), []
            if log.table:
                if not path.is_file():
                    raise InputError(f"{path}: a table follows a long output; save it to a file")
                with open_contents(path) as again:
                    parts = self._tables(path, again, log.table)
        else:
            log, parts = logs.Log(), self._tables(path, contents, format_)
            if path.is_file():
                with open_contents(path) as again:
                    log = logs.parse(path, again.text())
        if log.is_recognised:
            parts.append(Part(path, Format.TEXT, audit_log(log)))
        if not parts:
            raise UnrelatedFileError(f"{path}: a text file with nothing to judge; {_READABLE}")
        return parts
