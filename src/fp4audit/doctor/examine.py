"""Runs the known GEMMs under the probe, and holds the audit against what they must show."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp4audit.attribution.from_run import audit_run
from fp4audit.audit.model import Audit
from fp4audit.capture import nsys
from fp4audit.capture.session import capture
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import UNKNOWN
from fp4audit.probe.events import Plan
from fp4audit.wording import short_kernel, some

OK, ABSENT, UNPROVEN, WRONG = "ok", "absent", "unproven", "wrong"
# Blackwell runs block scaling on its MXFP8 kernels.
_EXPECTED = {"delayed": {"fp8"}, "current": {"fp8"}, "block": {"fp8", "mxfp8"}}
_TIMEOUT_S = 300
_NO_TORCH = "not installed; name the job's interpreter with --python"


class Result(NamedTuple):
    subject: str
    status: str
    detail: str


def examine(
    python: str, profiler: str, nsys_path: Path | None, classifier: Classifier
) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="fp4audit-") as folder:
        facts_file = Path(folder, "facts.json")
        command = [python, str(Path(__file__).with_name("known_gemms.py")), str(facts_file)]
        plan = Plan(folder, profiler, warmup=2, steps=2, untraced=0, references=False)
        capture(command, plan, nsys_path, _TIMEOUT_S, say=lambda _: None)
        audit = audit_run(Path(folder), classifier)
        facts = json.loads(facts_file.read_text()) if facts_file.exists() else {}
    return [
        *_environment(audit, facts),
        _profiler(audit, nsys.find_nsys(nsys_path)),
        *recipe_results(audit, facts),
        *(Result("capture", UNPROVEN, f"{gap.message} {gap.fix or ''}") for gap in audit.gaps),
    ]


def exit_code(results: list[Result]) -> int:
    statuses = {result.status for result in results}
    return 1 if WRONG in statuses else 3 if UNPROVEN in statuses else 0


def recipe_results(audit: Audit, facts: dict[str, Any]) -> Iterator[Result]:
    for name in facts.get("recipes", []):
        gemms = [gemm for gemm in audit.gemms if gemm.module == name and gemm.kernel]
        kernels = some((short_kernel(gemm.kernel) for gemm in gemms), 1)
        recipe = facts.get("forms", {}).get(name, name)
        misread = [
            g for g in gemms if g.executed not in {UNKNOWN, *_EXPECTED.get(recipe, [recipe])}
        ]
        if name in facts["errors"]:
            yield Result(name, UNPROVEN, f"it failed to run: {facts['errors'][name]}")
        elif misread:
            yield Result(name, WRONG, f"read as {misread[0].executed}: {misread[0].kernel}")
        elif {gemm.pass_ for gemm in gemms} != {"fprop", "dgrad", "wgrad"}:
            yield Result(name, UNPROVEN, "its kernels were not captured")
        elif unnamed := [gemm for gemm in gemms if gemm.inferred or gemm.executed == UNKNOWN]:
            advice = "add its signature to fp4audit.toml"
            yield Result(name, UNPROVEN, f"{unnamed[0].kernel} is not recognised; {advice}")
        else:
            yield Result(name, OK, f"recognised as {gemms[0].executed.upper()}: {kernels}")
    yield from (Result(name, ABSENT, why) for name, why in facts.get("unavailable", {}).items())


def _environment(audit: Audit, facts: dict[str, Any]) -> Iterator[Result]:
    run = audit.run
    gpu = run.gpu and f"{run.gpu}, compute capability {run.compute_capability}"
    for subject, found, otherwise in (
        ("driver", run.versions.get("driver"), "NVML does not answer"),
        ("GPU", gpu, "torch sees none"),
        ("torch", run.versions.get("torch"), _NO_TORCH),
    ):
        yield Result(subject, OK if found else UNPROVEN, found or otherwise)
    if "te_error" in facts or "transformer_engine" not in run.versions:
        yield Result("TE", UNPROVEN, facts.get("te_error", "not tried without a GPU"))
    else:
        yield Result("TE", OK, run.versions["transformer_engine"])


def _profiler(audit: Audit, nsys_path: Path | None) -> Result:
    if nsys_path is None:
        return Result("nsys", ABSENT, "not found; torch.profiler records instead")
    version = nsys.version(nsys_path) or "of no known version"
    if audit.run.profiler != "nsys":
        return Result("nsys", ABSENT, f"{version}, not used")
    if any(rank.steps for rank in audit.ranks):
        return Result("nsys", OK, f"{version}; its importer and SQLite export work")
    return Result(
        "nsys", UNPROVEN, f"{version} wrote no report; is its importer, QdstrmImporter, installed?"
    )
