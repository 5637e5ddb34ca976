"""A preview as JSON."""

from typing import TextIO

from fp4audit.preview.results import LIMITS, Preview, PreviewedLayer, Survey
from fp4audit.render.escaping import to_json

SCHEMA = 1


def write(preview: Preview, out: TextIO) -> None:
    survey = preview.survey
    others = [row for row in survey.rows if row.by_design or row.impact is None]
    document = {
        "schema": SCHEMA,
        "recipe": survey.recipe,
        "command": survey.command,
        "device": survey.device,
        "complete": preview.is_complete,
        "limits": LIMITS,
        "fresh_weights": survey.is_fresh,
        "tokens": survey.tokens,
        "impact": survey.impact if survey.ranked else None,
        "impact_unit": "nats" if survey.is_in_nats else "relative",
        "budget": preview.budget,
        "kept": _choice(survey, preview.kept),
        "last_blocks": _choice(survey, preview.last),
        "layers": [_layer(preview, row) for row in survey.ranked + others],
        "gaps": [{"message": gap.message, "fix": gap.fix} for gap in survey.gaps],
        "warnings": survey.warnings,
        "notes": survey.notes,
    }
    out.write(to_json(document, indent=2) + "\n")


def _choice(survey: Survey, rows: list[PreviewedLayer]) -> dict[str, object]:
    return {
        "modules": [row.module for row in rows],
        "work_share": survey.work_share(*rows),
        "impact_share": survey.impact_share(*rows) if survey.ranked else None,
    }


def _layer(preview: Preview, row: PreviewedLayer) -> dict[str, object]:
    return {
        "module": row.module,
        "impact": row.impact,
        "errors": row.errors,
        "keep_high": row in preview.high,
        "by_design": row.by_design,
        "unjudged": row.unjudged,
        "in_features": row.in_features,
        "out_features": row.out_features,
        "flops": row.flops,
    }
