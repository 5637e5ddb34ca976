"""From the paths that a user gives to the audit of one job."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path

from fp4audit.attribution.from_text import CUBLASLT_LOG, TE_LOG
from fp4audit.audit.model import Audit, Gap, add_new
from fp4audit.errors import InputError
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.folders import LeftOut, newer_report, read_path
from fp4audit.loading.merge import merge
from fp4audit.loading.probeless_job import assemble, second_witness
from fp4audit.loading.sources import Loader, Part
from fp4audit.readers.progress import Begin, ignore


def load_job(
    paths: Iterable[Path],
    classifier: Classifier,
    nsys_path: Path | None = None,
    begin: Begin = lambda activity: ignore,
) -> Audit:
    """Reads one job from either audits and runs or traces, and in both cases any logs."""
    paths, again = tee(paths)
    try:
        return _load_job(paths, Loader(classifier, nsys_path, begin))
    except OSError as error:
        raise InputError(f"{error.filename or next(again)}: {error.strerror or error}") from error


def _load_job(paths: Iterable[Path], loader: Loader) -> Audit:
    paths, again = tee(paths)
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

    left_out = LeftOut()
    job = merge(audits(_parts(paths, loader, left_out)))
    has_audits = bool(job.format or job.run.is_probed)
    for log in logs:  # quoted, whether or not its GEMMs were counted
        add_new(job, log.audit, ("log_lines", "notes"))
        if has_audits and job.gemms and log.audit.gemms:
            job.add_remarks([second_witness(job, log)])
    job.add_remarks(left_out.remarks(job))
    for path in (given := list(again)):
        if (report := newer_report(path)) and report not in given:
            message = f"{path.name} is older than {report.name} beside it."
            job.gaps.append(Gap(message, "Judge the report itself, or export it again."))
    return job


def _parts(paths: Iterable[Path], loader: Loader, left_out: LeftOut) -> Iterator[Part]:
    """Reads the paths. A trace that is named twice, as by itself and by its folder, counts once."""
    first_named: dict[Path, tuple[int, Path]] = {}
    for number, path in enumerate(loader.ahead(paths)):
        for part in read_path(path, loader, left_out):
            naming = number, part.path
            if part.is_saved or first_named.setdefault(part.path.resolve(), naming) == naming:
                yield part
