"""Sums up the audit of a preview."""

from collections.abc import Iterator

from fp4audit.audit.model import Audit, Gap
from fp4audit.data import load_rules
from fp4audit.policy.exemptions import SMALL
from fp4audit.preview.results import PreviewedLayer, Survey
from fp4audit.preview.rows import loss_unit, parts_of, rows_of
from fp4audit.probe.events import DELAYED_SCALING_STEPS
from fp4audit.verdict.stack import Stack
from fp4audit.wording import count, fold, some, spans

_FRESH = (
    "The weights look freshly initialised, so this ranking says little about a trained model. "
    "Preview a job that loads a checkpoint."
)
_FEW_TOKENS = 512


def survey_of(audit: Audit) -> Survey:
    parts = list(parts_of(audit))
    unit, is_in_nats = loss_unit(parts)
    judged = [part for part in parts if part.seen.seen_tokens and not part.by_design]
    dense = [part for part in judged if not part.is_grouped]  # experts see a token several times
    survey = Survey(
        audit.previewed_recipe or "",
        audit.run.command or "",
        (audit.run.gpu or "CPU") if audit.ranks else None,
        rows_of(parts, unit),
        is_in_nats,
        is_fresh=2 * sum(part.seen.looks_fresh for part in judged) > len(judged),
        tokens=max((part.seen.seen_tokens for part in dense or judged), default=0),
        gaps=list(audit.gaps),
        warnings=[],
        notes=[note.message for note in audit.notes],
        frameworks=Stack(audit).frameworks,
    )
    survey.gaps += _gaps(survey, audit)
    survey.warnings += _warnings(survey, audit)
    return survey


def _gaps(survey: Survey, audit: Audit) -> Iterator[Gap]:
    if audit.gaps and not audit.steps:
        return  # they tell why the job took no step
    yield from _unjudged(survey.candidates)
    if not survey.impact and any(row.impact is not None for row in survey.candidates):
        yield Gap(
            "Every layer's impact is zero, as in a model whose output projections start at zero.",
            "Preview a job that loads a checkpoint; one of a few steps is enough.",
        )
    if not survey.candidates:
        reasons = some(row.by_design or "" for row in survey.rows)
        yield Gap(
            "The step has no linear layer that a recipe would quantize"
            + (f": all are high by design ({reasons})." if reasons else "."),
            "Preview the model at the size that you will train."
            if any(row.by_design == SMALL for row in survey.rows)
            else "Preview a script that runs a forward and a backward pass of the model.",
        )


def _unjudged(rows: list[PreviewedLayer]) -> Iterator[Gap]:
    for name, cause in load_rules("preview").items():
        if modules := [row.module for row in rows if row.unjudged == name]:
            layers = f"{count(len(modules), 'layer')} unjudged ({some(fold(modules))})"
            yield Gap(f"{layers}: {cause['text']}.", cause["fix"])


def _warnings(survey: Survey, audit: Audit) -> Iterator[str]:
    if not survey.ranked:
        return
    if survey.is_fresh:
        yield _FRESH
    if survey.tokens < _FEW_TOKENS:
        yield f"The step had {count(survey.tokens, 'token')}; the ranking is noisy with so few."
    is_delayed = any(gemm.scaling == "delayed" for gemm in audit.gemms)
    if is_delayed and audit.previews[0].steps < DELAYED_SCALING_STEPS:
        yield (
            "Delayed scaling may flush the first steps' gradients. Let the job run "
            f"{DELAYED_SCALING_STEPS} steps, or preview it in BF16."
        )
    if (world_size := audit.run.world_size or 0) > len(audit.ranks):
        yield (
            f"Of {world_size} ranks only {spans(rank.rank for rank in audit.ranks)} ran here. "
            "Layers that other nodes hold, as in a pipeline, are missing from the choice."
        )
    used = {row.module for row in survey.rows}
    if unused := fold(each.module for each in audit.unused_weights if each.module not in used):
        yield f"No GEMM was seen to use these weights, so they are not ranked: {some(unused)}."
