"""fp4audit for tests and scripts: `check` and `report` as functions.

Where the command would exit with 2, they raise `InputError`.
"""

import io
import os
from pathlib import Path
from typing import Literal, cast

from fp4audit import limits
from fp4audit.audit import store
from fp4audit.audit.model import Audit, Gap, Gemm
from fp4audit.capture import DEFAULT_TIMEOUT_S, destinations
from fp4audit.capture.command import job_command, named_paths
from fp4audit.capture.earlier import Earlier
from fp4audit.capture.rehearsal import capture_all
from fp4audit.checks import RULES
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job
from fp4audit.patterns import Pattern
from fp4audit.policy.loading import load_settings
from fp4audit.policy.settings import Settings
from fp4audit.probe.plan import Plan
from fp4audit.render import formats
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report, judge
from fp4audit.watch import campaign_among
from fp4audit.watch.report import campaign_report
from fp4audit.watch.views import WRITERS

StrPath = str | os.PathLike[str]
Verdict = Literal["pass", "fail", "inconclusive"]
Pass = Literal["fprop", "recompute", "dgrad", "wgrad", "unknown"]


class Result:
    """A judged run. It is true only for a pass, and `str` gives the report."""

    def __init__(self, judged: Report, writers: formats.Writers = formats.REPORT) -> None:
        self._judged, self._writers = judged, writers
        self.verdict = cast(Verdict, judged.verdict)
        # The share of the quantized GEMM work; None without any, or if `precision_only`.
        self.numbers_judged: float | None = judged.coverage.share
        self.precision_only: bool = judged.coverage.precision_only
        self.findings: list[Finding] = judged.findings  # the most severe first
        self.gaps: list[Gap] = judged.gaps
        self.audit: Audit = judged.audit

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def gemms(self, modules: str = "*", pass_: Pass | None = None) -> list[Gemm]:
        """The GEMMs of the layers that match. Raises if there are none, lest a test be vacuous."""
        pattern = Pattern.parse(modules)
        found = [
            gemm
            for gemm in self.audit.gemms
            if pattern.matches(gemm.module or "") and pass_ in (None, gemm.pass_)
        ]
        if not found:
            raise LookupError(f"no {pass_ or 'GEMM'} of a layer matching {modules!r} was seen")
        return found

    def precisions(self, modules: str = "*", pass_: Pass | None = None) -> set[str]:
        """What those GEMMs ran in."""
        return {gemm.executed for gemm in self.gemms(modules, pass_)}

    def render(self, format: str = "text") -> str:
        """The report in any of the formats of `--format`."""
        if format not in formats.REPORT:
            raise InputError(f"there is no format {format!r}; use {', '.join(formats.REPORT)}")
        out = io.StringIO()
        formats.write(self._judged, self._writers, format, out)
        return out.getvalue()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        rules = dict.fromkeys(each.rule for each in self.findings if each.severity != "note")
        return f"<fp4audit.Result {', '.join([self.verdict, *rules])}>"


def report(path: StrPath, *more_paths: StrPath, settings: Settings | None = None) -> Result:
    """Judge audits, runs, traces or logs as one job. `settings` default to `load_settings()`."""
    settings = settings or load_settings()
    paths = [Path(each) for each in (path, *more_paths)]
    if campaign := campaign_among(paths):
        return Result(campaign_report(campaign, settings), WRITERS)
    audit = load_job(paths, Classifier(settings.kernels))
    return Result(judge(audit, settings, RULES))


def check(
    *command: StrPath,
    settings: Settings | None = None,
    save: StrPath | None = None,
    warmup: int = Plan.warmup,
    steps: int = Plan.steps,
    step_on: str | None = None,
    profiler: Literal["auto", "nsys", "torch"] = "auto",
    timeout_s: float = DEFAULT_TIMEOUT_S,
    numerics: bool = True,
    rehearse: str | None = None,
    keep_writes: bool = False,
) -> Result:
    """Run a script or a command for a few steps, then judge it. Call it on the main thread.

    The job's output goes to standard error. Its audit is kept only if `save` names a file.
    """
    words, earlier = [os.fspath(word) for word in command], Earlier()
    path = None if save is None else Path(save)
    if path:
        destinations.require_apart([path], named_paths(words))
        destinations.require_replaceable(path, destinations.AUDIT)
        earlier.set_aside(path)
    try:
        if not command or min(warmup, steps) < 1:
            raise InputError("check needs a script or command, a warm-up step and a measured step")
        limits.require_at_most(max(warmup, steps), limits.STEPS, "steps")
        settings = settings or load_settings()
        with scratch_folder() as folder:
            plan = Plan(
                str(folder),
                profiler,
                warmup,
                steps,
                step_on=step_on,
                numerics=numerics,
                protected=not keep_writes,
            )
            runs = capture_all(job_command(words), plan, None, timeout_s, rehearse)
            audit = load_job(runs, Classifier(settings.kernels))
        if path:
            store.save(audit, path)
            if audit.has_measured(steps):
                earlier.delete(path)
    finally:
        earlier.tell()
    return Result(judge(audit, settings, RULES))
