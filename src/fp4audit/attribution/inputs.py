"""From the paths that a user gives to the audit of one job."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fp4audit.attribution.from_text import CUBLASLT_LOG, TE_LOG
from fp4audit.attribution.merge import add_new, merge
from fp4audit.attribution.probeless_job import assemble
from fp4audit.attribution.sources import Loader, Part
from fp4audit.audit import store
from fp4audit.audit.model import Audit, Note
from fp4audit.capture.run_folder import is_run_folder
from fp4audit.errors import InputError, UnrelatedFileError
from fp4audit.kernels.classifier import Classifier
from fp4audit.readers.progress import Begin, ignore
from fp4audit.wording import some

# In a folder, a file so named must be readable: skipping it could hide a rank.
_TRACE_SUFFIXES = {".sqlite", ".nsys-rep", ".trace"}


def load_job(
    paths: Sequence[Path],
    classifier: Classifier,
    nsys_path: Path | None = None,
    begin: Begin = lambda activity: ignore,
) -> Audit:
    """Either audits and runs or traces, and in both cases any logs."""
    traces: list[Part] = []
    logs: list[Part] = []

    def audits(parts: Iterable[Part]) -> Iterator[tuple[str, Audit]]:
        # Lazily, as a job may have a thousand saved audits.
        saved = None
        for part in parts:
            if part.is_saved:
                saved = part.path
                yield str(part.path), part.audit
            else:
                (logs if part.audit.run.source in (CUBLASLT_LOG, TE_LOG) else traces).append(part)
            if saved and traces:
                raise InputError(
                    f"{saved} is an audit and {traces[0].path} a trace. Give one kind at a time, "
                    "or set two runs side by side with `fp4audit compare`."
                )
        if not saved:
            yield "the traces", assemble(traces, logs)

    job = merge(audits(_parts(paths, Loader(classifier, nsys_path, begin))))
    for log in logs:  # quoted, whether or not its GEMMs were counted
        add_new(job, log.audit, ("log_lines", "notes"))
    return job


def _parts(paths: Sequence[Path], loader: Loader) -> Iterator[Part]:
    seen: set[Path] = set()
    for path in paths:
        is_one = is_run_folder(path) or not path.is_dir()
        for part in loader.load(path) if is_one else _folder(path, loader):
            if part.is_saved or part.path.resolve() not in seen:
                seen.add(part.path.resolve())
                yield part


def _folder(folder: Path, loader: Loader) -> Iterator[Part]:
    """Its audits if it has any, else whatever else in it can be judged."""
    if audits := sorted(folder.glob(f"*{store.SUFFIX}")):
        yield from (part for path in audits for part in loader.load(path))
        return
    parts, skipped = [], []
    for path in sorted(folder.glob("[!.]*")):
        # An export spares the time, and the nsys, that its report would need.
        is_exported = path.suffix == ".nsys-rep" and path.with_suffix(".sqlite").is_file()
        if (path.is_file() or is_run_folder(path)) and not is_exported:
            try:
                parts += loader.load(path)
            except UnrelatedFileError:
                if _TRACE_SUFFIXES.intersection(path.suffixes):
                    raise
                skipped.append(path.name)
    if not parts:
        raise InputError(f"{folder}: the folder holds no {store.SUFFIX} files, traces or logs")
    if skipped:
        parts[0].audit.notes.append(Note(f"Skipped, as no trace or log: {some(skipped)}."))
    yield from parts
