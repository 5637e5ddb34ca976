import glob
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fp4audit.capture.command import job_command, named_paths
from fp4audit.capture.destinations import discard, is_audit, require_writable
from fp4audit.cli.judging import Judging, judging_options
from fp4audit.cli.options import (
    keep_writes_option,
    profiler_options,
    require_function,
    step_on_option,
    timeout_option,
)
from fp4audit.cli.output import RUNS_FOLDER, claim_outputs
from fp4audit.errors import InputError
from fp4audit.probe.events import Plan
from fp4audit.render import formats
from fp4audit.wording import say

if TYPE_CHECKING:
    from fp4audit.audit.model import Audit
    from fp4audit.policy.settings import Settings

_LOG_SUFFIX = ".job.log"
_steps_option = partial(click.option, type=click.IntRange(1), show_default=True)


class _Check(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A mistyped option fails the check too, so no earlier result may stay."""
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError:
            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            lenient.allow_interspersed_args = False
            super().parse_args(lenient, list(args))
            outputs, save = lenient.params.get("outputs") or (), lenient.params.get("save") or ""
            with suppress(InputError):
                discard(filter(is_audit, [Path(save)]))
                job = named_paths(list(lenient.params.get("command") or ()))
                claim_outputs(outputs, formats.REPORT, job, lenient.params.get("config"))
            raise


@click.command(cls=_Check, context_settings={"allow_interspersed_args": False})
@judging_options
@_steps_option("--warmup", default=Plan.warmup, help="Steps to skip.")
@_steps_option("--steps", default=Plan.steps, help="Steps to measure.")
@step_on_option
@click.option(
    "--rehearse",
    metavar="RANKS/WORLD",
    help="Run each of these ranks alone, on one GPU: 0,448/512, or auto/512 for one of each stage.",
)
@profiler_options
@timeout_option
@keep_writes_option
@click.option(
    "--reference/--no-reference",
    default=True,
    help="Time the job's shapes afterwards, so that speedups are measured. Default: on.",
)
@click.option(
    "--numerics/--no-numerics",
    default=True,
    help="Compare the last step's GEMMs with the exact products. Default: on.",
)
@click.option(
    "--keep-trace",
    is_flag=True,
    help="Keep the run folder beside the audit, for `report`. It holds the job's environment.",
)
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT [ARG]... | -- COMMAND...")
def check(
    command: tuple[str, ...],
    warmup: int,
    steps: int,
    step_on: str | None,
    rehearse: str | None,
    profiler: str,
    nsys_path: Path | None,
    nsys_options: tuple[str, ...],
    timeout: float,
    keep_writes: bool,
    reference: bool,
    numerics: bool,
    keep_trace: bool,
    **options: Any,
) -> None:
    """Run a training job for a few steps, then judge it.

    The job runs unmodified, but nothing that it writes lasts. Its output goes to standard error.
    """
    from fp4audit.attribution.from_run import audit_runs
    from fp4audit.capture.rehearsal import capture_all
    from fp4audit.kernels.classifier import Classifier

    judging = Judging(**options)
    settings = _prepare(judging, list(command), keep_trace)
    job = job_command(list(command))
    require_function(step_on)
    with tempfile.TemporaryDirectory(prefix="fp4audit-", ignore_cleanup_errors=True) as folder:
        plan = Plan(
            folder,
            profiler,
            warmup,
            steps,
            step_on=step_on,
            references=reference,
            numerics=numerics,
            protected=not keep_writes,
        )
        runs = capture_all(job, plan, nsys_path, timeout, rehearse, nsys_options)
        audit = audit_runs(runs, Classifier(settings.kernels))
        if audit.run.profiler:
            _keep(audit, Path(folder), runs, judging, keep_trace)
    judging.conclude(audit, settings)


def _prepare(judging: Judging, command: list[str], keep_trace: bool) -> "Settings":
    from fp4audit.capture.run_folder import holds_runs

    stem = f"{socket.gethostname()}-rank"
    path = judging.save_path(stem)
    if judging.save and path != Path(judging.save):  # a folder, which other nodes share
        for suffix in (path.suffix, _LOG_SUFFIX):
            discard(path.parent.glob(f"{glob.escape(stem)}[0-9]*{suffix}"))
    if judging.save and keep_trace and holds_runs(kept := path.with_suffix(".trace")):
        shutil.rmtree(kept, ignore_errors=True)
    beside = [path.with_suffix(_LOG_SUFFIX)] if judging.save else []
    return judging.prepare(named_paths(command), stem, beside)


def _keep(
    audit: "Audit", folder: Path, runs: list[Path], judging: Judging, keep_trace: bool
) -> None:
    """Save the audit and the job's output. A run that is lost would have to be paid for again."""
    from fp4audit import scrub
    from fp4audit.audit import store
    from fp4audit.capture.run_folder import JOB_LOG, keep

    node = f"{socket.gethostname()}-rank{audit.ranks[0].rank if audit.ranks else 0}"
    dated = f"{time.strftime('%Y%m%d-%H%M%S')}-{node}-{os.getpid()}{store.SUFFIX}"
    wanted = judging.save_path(node) if judging.save else RUNS_FOLDER / dated
    for place in (wanted, None):
        try:
            path = place or Path(tempfile.mkdtemp(prefix="fp4audit-")) / dated
            require_writable(path)
            store.save(audit, path)
            break
        except (InputError, OSError) as error:
            say(str(error))
    else:
        return
    say(f"saved the audit as {path}")
    has_unread_trace = not audit.kernels and audit.run.gpu and audit.ranks
    try:
        with path.with_suffix(_LOG_SUFFIX).open("wb") as log:
            log.writelines((run / JOB_LOG).read_bytes() for run in runs)
        if keep_trace or has_unread_trace:
            kept = keep(folder, path.with_suffix(".trace"))
            say(f"kept the run in {kept}; it holds the job's environment, which --share leaves out")
        if judging.share:
            scrub.pack(runs, judging.share)
    except (OSError, InputError) as error:
        say(f"could not keep the job's output or trace: {error}")
