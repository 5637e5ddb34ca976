import sys
from dataclasses import replace
from pathlib import Path

import click

from fp4audit.capture.command import job_command, named_paths
from fp4audit.capture.destinations import AUDIT, Kind, head_of, is_audit
from fp4audit.cli.options import (
    keep_writes_option,
    output_options,
    path_option,
    require_function,
    step_on_option,
    timeout_option,
)
from fp4audit.cli.output import Outputs, claim, with_settings
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder
from fp4audit.probe.plan import Plan
from fp4audit.render import formats
from fp4audit.wording import say

_CHOICES = {"map": "precision_map"} | {name: name for name in ("megatron", "torchtitan", "bionemo")}
_VIEWS = {**formats.views_of("preview"), **{k: f"preview.views.{v}" for k, v in _CHOICES.items()}}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--recipe",
    type=click.Choice(["nvfp4", "mxfp8", "fp8"], case_sensitive=False),
    help="The recipe to emulate. Default: nvfp4.",
)
@click.option(
    "--keep",
    type=float,
    default=15,
    show_default=True,
    metavar="PERCENT",
    help="The share of GEMM work that may stay in high precision.",
)
@click.option("--blocks", is_flag=True, help="Keep whole blocks high, not single layers.")
@output_options(_VIEWS)
@path_option("--save", help="Save the preview as an audit, which `preview FILE` shows again.")
@step_on_option
@timeout_option
@keep_writes_option
@click.argument(
    "command", nargs=-1, required=True, metavar="SCRIPT [ARG]... | -- COMMAND... | AUDIT"
)
def preview(
    command: tuple[str, ...],
    recipe: str | None,
    keep: float,
    blocks: bool,
    format_name: str,
    outputs: tuple[Path, ...],
    save: Path | None,
    step_on: str | None,
    timeout: float,
    keep_writes: bool,
) -> None:
    """Rank a job's layers by what a recipe would do to them, and choose which to keep high.

    The job runs unmodified for one step, on any GPU or a CPU. This does not predict its final loss.

    -o writes the choice too: .toml for `check --config`, .yaml for Megatron, .fqns for torchtitan,
    .overrides for BioNeMo.
    """
    from fp4audit.audit import store
    from fp4audit.capture.rehearsal import capture_all
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job
    from fp4audit.preview.choice import choose
    from fp4audit.preview.survey import survey_of
    from fp4audit.verdict.judge import EXIT_CODES

    reports = Outputs(_VIEWS, format_name, outputs)
    inputs = with_settings(named_paths(list(command)), None)
    reports.remove_earlier_verdicts(inputs)
    if not 0 <= keep <= 100:
        raise InputError(f"--keep {keep:g}: give a percentage from 0 to 100")
    require_function(step_on)
    is_saved = len(command) == 1 and is_audit(Path(command[0]))
    job = [] if is_saved else job_command(list(command))
    choices = [path for path in outputs if formats.format_of(path, _VIEWS) in _CHOICES]
    choice = Kind("a choice that preview wrote", _is_choice)
    saves = [(save, AUDIT)] if save else []
    claim([*reports.kinds(**dict.fromkeys(_CHOICES, choice)), *saves], inputs)
    if is_saved:
        audit = store.load(Path(command[0]))
        _require_preview(command[0], audit.previewed_recipe, recipe)
    else:
        with scratch_folder() as folder:
            plan = Plan(str(folder), "none", step_on=step_on, protected=not keep_writes)
            runs = capture_all(job, replace(plan, preview=recipe or "nvfp4"), None, timeout, None)
            audit = load_job(runs, Classifier())
    written = {format_name, *(formats.format_of(path, _VIEWS) for path in choices)}
    result = choose(survey_of(audit), keep / 100, blocks or "bionemo" in written)
    if save and not result.survey.ranked and save.exists():
        say(f"no layer was judged, so {save} stays as it was")
    elif save:
        store.save(audit, save)
    if not result.survey.ranked:  # a file without a choice would quantize every layer
        reports.paths = [path for path in outputs if path not in choices]
        if choices:
            say(f"no layer was judged, so nothing was written to {' or '.join(map(str, choices))}")
        reports.format_name = "text" if format_name in _CHOICES else format_name
    reports.show(result)
    sys.exit(0 if result.is_complete else EXIT_CODES["inconclusive"])


def _require_preview(name: str, previewed: str | None, asked: str | None) -> None:
    if previewed is None:
        raise InputError(
            f"{name}: an audit of `check`, not a preview; give it to `fp4audit report`"
        )
    if asked not in (None, previewed):
        raise InputError(f"{name}: a preview of {previewed}; run the job again for {asked}")


def _is_choice(path: Path) -> bool:
    """Whether `preview` wrote this file. Jobs keep their own settings under these suffixes too."""
    from fp4audit.preview.results import WRITTEN_BY

    return WRITTEN_BY.encode() in head_of(path)
