"""Runs a job for one step, and reads what its ranks saw."""

import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fp4audit.attribution.diagnosis import early_end
from fp4audit.attribution.from_run import training_processes
from fp4audit.attribution.side_effects import side_effects
from fp4audit.audit.model import Gap
from fp4audit.capture.job import run_job
from fp4audit.capture.progress import Progress
from fp4audit.capture.protection import protecting
from fp4audit.capture.redaction import shareable_command, without_paths
from fp4audit.capture.run_folder import Manifest
from fp4audit.capture.session import announcement
from fp4audit.data import load_rules
from fp4audit.policy.exemptions import SMALL
from fp4audit.preview.results import Row, Survey
from fp4audit.preview.rows import loss_unit, parts_of, rows_of
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord, RunFolder
from fp4audit.wording import count, fold, say, some, spans

_FRESH = (
    "The weights look freshly initialised, so this ranking says little about a trained model. "
    "Preview a job that loads a checkpoint."
)
_FEW_TOKENS = 512


def survey_job(
    command: list[str], recipe: str, timeout_s: float, step_on: str | None, keep_writes: bool
) -> Survey:
    with tempfile.TemporaryDirectory(prefix="fp4audit-", ignore_cleanup_errors=True) as folder:
        plan = events.Plan(folder, "none", step_on=step_on, references=False, preview=recipe)
        plan = replace(plan, protected=not keep_writes)
        _run(command, replace(plan, wraps_launcher="LOCAL_WORLD_SIZE" not in os.environ), timeout_s)
        return read_survey(RunFolder(Path(folder)), recipe)


def _run(command: list[str], plan: events.Plan, timeout_s: float) -> None:
    shown, started, folder = shareable_command(command), time.time(), Path(plan.folder)
    with protecting(plan) as protection:
        say(announcement(shown, plan))
        progress = Progress(plan, lambda _step: None)
        ending, files = run_job(command, progress, [], timeout_s, False, say, protection)
    Manifest(shown, "", started, plan, ending, {}, files=files).save(folder)


def read_survey(folder: RunFolder, recipe: str) -> Survey:
    trainers = training_processes(folder.records)
    parts = [part for record in trainers for part in parts_of(record)]
    unit, is_in_nats = loss_unit(parts)
    judged = [part for part in parts if part.seen.seen_tokens and not part.by_design]
    dense = [part for part in judged if not part.is_grouped]  # experts see a token several times
    survey = Survey(
        recipe,
        folder.manifest.command,
        (trainers[0].process.gpu or "CPU") if trainers else None,
        rows_of(parts, unit),
        is_in_nats,
        is_fresh=2 * sum(part.seen.looks_fresh for part in judged) > len(judged),
        tokens=max((part.seen.seen_tokens for part in dense or judged), default=0),
        gaps=[],
        warnings=[],
        notes=[note.message for note in side_effects(folder)],
    )
    survey.gaps += _gaps(survey, folder, trainers)
    survey.warnings += _warnings(survey, trainers)
    return survey


def _gaps(survey: Survey, folder: RunFolder, trainers: list[ProcessRecord]) -> Iterator[Gap]:
    ending = folder.manifest.ending
    has_ended_well = ending.reason == "exited" and not (ending.exit_code or ending.hidden_failure)
    # A script need not step its optimizer: one backward pass is enough.
    has_run = survey.rows or any(record.of(events.Step) for record in folder.records)
    if not (has_ended_well and has_run):
        steps = min((record.step_count for record in trainers), default=0)
        if causes := list(early_end(folder, steps)):
            yield from causes
            return
    problems = (each.message for record in folder.records for each in record.of(events.Problem))
    for message in dict.fromkeys(problems):
        yield Gap(f"Not everything was observed: {without_paths(message)}.")
    yield from _unjudged(survey.candidates)
    if not survey.candidates:
        reasons = some(row.by_design or "" for row in survey.rows)
        yield Gap(
            "The step has no linear layer that a recipe would quantize"
            + (f": all are high by design ({reasons})." if reasons else "."),
            "Preview the model at the size that you will train."
            if any(row.by_design == SMALL for row in survey.rows)
            else "Preview a script that runs a forward and a backward pass of the model.",
        )


def _unjudged(rows: list[Row]) -> Iterator[Gap]:
    for name, cause in load_rules("preview").items():
        if modules := [row.module for row in rows if row.unjudged == name]:
            layers = f"{count(len(modules), 'layer')} unjudged ({some(fold(modules))})"
            yield Gap(f"{layers}: {cause['text']}.", cause["fix"])


def _warnings(survey: Survey, trainers: list[ProcessRecord]) -> Iterator[str]:
    if not survey.ranked:
        return
    if survey.is_fresh:
        yield _FRESH
    if survey.tokens < _FEW_TOKENS:
        yield f"The step had {count(survey.tokens, 'token')}; the ranking is noisy with so few."
    is_delayed = any(site.scaling == "delayed" for site in trainers[0].of(events.Site))
    if is_delayed and len(trainers[0].of(events.Step)) < events.DELAYED_SCALING_STEPS:
        yield (
            "Delayed scaling may flush the first steps' gradients. Let the job run "
            f"{events.DELAYED_SCALING_STEPS} steps, or preview it in BF16."
        )
    if (world_size := max(record.process.world_size for record in trainers)) > len(trainers):
        yield (
            f"Of {world_size} ranks only {spans(record.rank for record in trainers)} ran here. "
            "Layers that other nodes hold, as in a pipeline, are missing from the choice."
        )
    used = {row.module for row in survey.rows}
    latest = (event for record in trainers for event in record.of(events.UnusedWeights)[-1:])
    if unused := fold(name for event in latest for name in event.modules if name not in used):
        yield f"No GEMM was seen to use these weights, so they are not ranked: {some(unused)}."
