from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from fp4audit import limits
from fp4audit.capture.command import job_command, named_paths
from fp4audit.capture.destinations import require_apart
from fp4audit.capture.meeting import Task
from fp4audit.capture.run_folder import LOG_SUFFIX
from fp4audit.cli import together
from fp4audit.cli.judging import Judging, judging_options
from fp4audit.cli.keeping import Keeper
from fp4audit.cli.options import (
    keep_writes_option,
    profiler_options,
    require_function,
    step_on_option,
    timeout_option,
)
from fp4audit.cli.output import with_settings
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder
from fp4audit.probe.plan import Plan

_steps_option = partial(click.option, type=click.IntRange(1, limits.STEPS), show_default=True)


class _Check(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Clears earlier results if an option is mistyped, since that fails the check too."""
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError:
            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            lenient.allow_interspersed_args = False
            super().parse_args(lenient, list(args))
            given: dict[str, Any] = {f.name: lenient.params.get(f.name) for f in fields(Judging)}
            given["outputs"] = given["outputs"] or ()
            judging = Judging(**given)
            command = list(lenient.params.get("command") or ())
            keeper = Keeper(judging, command, Task.of_this_process())
            with suppress(InputError, OSError):
                inputs = with_settings(named_paths(command), judging.config)
                judging.reports.remove_earlier_verdicts(inputs)
                keeper.set_earlier_audits_aside(inputs)
            keeper.tell_of_earlier()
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
    help="Keep the run folder beside the audit, for `report`. nsys's trace holds the environment.",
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
    from fp4audit.capture.rehearsal import capture_all
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job

    judging, words = Judging(**options), list(command)
    task = None if rehearse else Task.of_this_process()
    keeper = Keeper(judging, words, task, keep_trace)
    click.get_current_context().call_on_close(keeper.tell_of_earlier)
    with together.meeting_of(task, judging, timeout) as meeting:
        clears = meeting is None or meeting.is_opener
        inputs = with_settings(named_paths(words), judging.config)
        judging.reports.remove_earlier_verdicts(inputs)
        if clears:
            keeper.set_earlier_audits_aside(inputs)
        settings = judging.prepare(inputs, keeper.stem)
        if judging.save:
            audit_path = judging.save_path(keeper.stem)
            require_apart([audit_path, audit_path.with_suffix(LOG_SUFFIX)], inputs)
        job = job_command(words)
        require_function(step_on)
        if clears:
            keeper.set_earlier_runs_aside()
        if meeting:
            meeting.open()
        with scratch_folder() as folder:
            plan = Plan(
                str(folder),
                profiler,
                warmup,
                steps,
                step_on=step_on,
                references=reference,
                numerics=numerics,
                protected=not keep_writes,
                expect=judging.expect,
            )
            runs = capture_all(job, plan, nsys_path, timeout, rehearse, nsys_options, meeting)
            audit = load_job(runs, Classifier(settings.kernels))
            has_company = bool(meeting and not together.is_alone(meeting, judging))
            is_wanted = audit.run.profiler or has_company
            saved = keeper.keep(audit, folder, runs, steps, has_company) if is_wanted else None
        if meeting:
            together.conclude(meeting, judging, settings, audit, saved, keeper.delete_replaced)
        keeper.delete_replaced()
        judging.conclude(audit, settings)
