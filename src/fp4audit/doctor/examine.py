"""Records the known faults as `check` would, and examines such a run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from fp4audit import limits
from fp4audit.attribution.from_run import audit_run
from fp4audit.audit.model import Audit
from fp4audit.capture import nsys
from fp4audit.capture.run_folder import DOCTOR_FACTS
from fp4audit.capture.session import capture
from fp4audit.doctor.results import ABSENT, OK, UNPROVEN, Facts, Result
from fp4audit.doctor.verdicts import Verdicts
from fp4audit.errors import InputError
from fp4audit.kernels.classifier import Classifier
from fp4audit.policy.settings import Settings
from fp4audit.probe.plan import Plan
from fp4audit.readers.run_folder import RunFolder, unpacked_runs

_TIMEOUT_S = 300
_NO_TORCH = "not installed; name the job's interpreter with --python"


def record(
    folder: Path, python: str, profiler: str, nsys_path: Path | None, nsys_options: Sequence[str]
) -> None:
    has_nsys = profiler != "torch" and nsys.find_nsys(nsys_path)
    forms = ["dense", "grouped", "graphed"] if has_nsys else ["dense", "grouped"]
    (facts := folder / DOCTOR_FACTS).write_text("{}")
    command = [python, str(Path(__file__).with_name("known_faults.py")), str(facts), *forms]
    plan = Plan(str(folder), profiler, numerics=True)
    capture(command, plan, nsys_path, _TIMEOUT_S, lambda _: None, nsys_options)


def examine_archive(path: Path, settings: Settings) -> list[Result]:
    limits.require_small_file(path, limits.DOCTOR_ARCHIVE_BYTES, "an archive of `doctor`")
    with unpacked_runs(path) as runs:
        if len(runs) > 1 or not (runs[0] / DOCTOR_FACTS).is_file():
            raise InputError(f"{path}: `doctor` did not write it; give it to `fp4audit report`")
        return examine(runs[0], settings)


def examine(folder: Path, settings: Settings) -> list[Result]:
    audit = audit_run(folder, Classifier(settings.kernels))
    stored = limits.read_small_file(folder / DOCTOR_FACTS, limits.RUN_FILE_BYTES, "facts")
    try:
        facts = msgspec.json.decode(stored, type=Facts)
    except msgspec.DecodeError as error:
        raise InputError(f"the run's {DOCTOR_FACTS} is damaged: {error}") from error
    results = [*_environment(audit, facts), _profiler(audit)]
    results += (Result(recipe, ABSENT, why) for recipe, why in facts.absent.items())
    if audit.gemms and not (facts.layers or audit.gaps):
        return [*results, Result("capture", UNPROVEN, "The job did not say which layers it ran.")]
    verdicts = Verdicts(audit, facts, settings)
    results += verdicts.results()
    if not RunFolder(folder).manifest.plan.numerics:
        return [*results, Result("numbers", ABSENT, "this run did not compare them")]
    return [*results, *verdicts.numbers()]


def _environment(audit: Audit, facts: Facts) -> Iterator[Result]:
    run = audit.run
    if run.constructed:
        yield Result("constructed", ABSENT, run.constructed)
    gpu = run.gpu and f"{run.gpu}, compute capability {run.compute_capability}"
    te = None if facts.errors else run.versions.get("transformer_engine")
    for subject, found, otherwise in (
        ("driver", run.versions.get("driver"), "NVML does not answer"),
        ("GPU", gpu, "torch sees none"),
        ("torch", run.versions.get("torch"), _NO_TORCH),
        ("TE", te, facts.errors.get("TE", "not tried without a GPU")),
    ):
        yield Result(subject, OK if found else UNPROVEN, found or otherwise)


def _profiler(audit: Audit) -> Result:
    if audit.run.profiler != "nsys":
        return Result("nsys", ABSENT, "not used, so CUDA graphs cannot be audited")
    if any(rank.steps for rank in audit.ranks):
        version = audit.run.versions.get("profiler", "of no known version")
        return Result("nsys", OK, f"{version}; its importer and SQLite export work")
    doubt = "no step was traced; if the job ran, is nsys's importer, QdstrmImporter, installed?"
    return Result("nsys", UNPROVEN, doubt)
