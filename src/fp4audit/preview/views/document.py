"""Describes a preview: the choice, and the layers with the most impact."""

from collections.abc import Iterator
from functools import partial

from fp4audit.preview.results import LIMITS, PASSES, Preview, PreviewedLayer
from fp4audit.preview.views.wording import headline
from fp4audit.render.document import Document, Fact, Notice, Section, Table, TableRow, single_bar
from fp4audit.render.html.heat_map import UNJUDGED, ByPass, Cell, heat, heat_names, map_of
from fp4audit.render.marks import Mark
from fp4audit.render.summary import notices
from fp4audit.wording import count, fold, some

_TERMINAL_ROWS = 12
_FILES = "-o keep.toml (for check), .yaml (Megatron), .fqns (torchtitan) or .overrides (BioNeMo)"
_KEPT = Mark("kept high", "*", is_fault=False)
# Shares of the worst layer's impact. They keep lesser layers apart beside one that has most of it.
_STEPS = (0.02, 0.1, 0.3, 0.6)


def describe(preview: Preview) -> Document:
    survey, summary = preview.survey, headline(preview)
    tokens = f"judged on {count(survey.tokens, 'token')}" if survey.tokens else None
    if survey.ranked and not preview.is_complete:
        summary += " The choice rests on the judged layers."
    return Document(
        f"fp4audit {survey.recipe.upper()} preview",
        list(filter(None, (survey.command, survey.device, tokens))),
        None if preview.is_complete else "inconclusive",
        summary,
        [
            *([_choices(preview), _map(preview), _layers(preview)] if survey.ranked else []),
            Section("Notes", facts=list(_notes(preview)), has_heading=False),
        ],
        [
            *notices([], survey.gaps, has_ranks=False),
            *(Notice("warning", warning) for warning in survey.warnings),
        ],
        list(_tiles(preview)) if survey.ranked else [],
    )


def _tiles(preview: Preview) -> Iterator[Fact]:
    survey, worst, kept = preview.survey, preview.survey.ranked[0], preview.kept
    yield Fact(
        "kept high", f"within {preview.budget:.0%} of the work", figure=count(len(kept), "layer")
    )
    yield Fact("impact removed", "estimated", figure=f"{survey.impact_share(*kept):.0%}")
    yield Fact(
        "by the last blocks",
        "on the same budget",
        figure=f"{survey.impact_share(*preview.last):.0%}",
    )
    yield Fact("worst layer", worst.module, figure=f"{survey.impact_share(worst):.0%}")


def _choices(preview: Preview) -> Section:
    survey, rows = preview.survey, []
    for name, layers in (("by impact", preview.kept), ("the last blocks", preview.last)):
        removed = survey.impact_share(*layers)
        cells = (str(len(layers)), f"{survey.work_share(*layers):.1%}", f"{removed:.1%}")
        rows.append(TableRow(name, cells, single_bar("gained", removed)))
    table = Table(("kept high", "layers", "work", "impact removed"), rows, full_bar=1)
    kept = fold(row.module for row in preview.kept)
    facts = [
        Fact("keep", some(kept, 12), in_full=", ".join(kept)),
        Fact("to apply", _FILES if kept else None),
        Fact("limits", LIMITS),
    ]
    return Section("What to keep high", table=table, facts=facts)


def _map(preview: Preview) -> Section:
    survey = preview.survey
    modules: dict[str | None, ByPass[PreviewedLayer]] = {
        row.module: {"fprop": [row]} for row in survey.candidates
    }
    chart = map_of(modules, partial(_cell, preview), heat_names(_STEPS, "{:.0%} of the worst"))
    lead = "Each layer's share of the impact on the model's output, by block."
    return Section(f"Where {survey.recipe.upper()} hurts", lead, chart=chart)


def _cell(preview: Preview, rows: list[PreviewedLayer]) -> Cell:
    """Shows the worst of the layers that share a cell."""
    survey, row = preview.survey, max(rows, key=lambda row: row.impact or 0)
    if row.impact is None:
        return Cell(UNJUDGED, f"{row.module}: unjudged", "-")
    colour = heat(row.impact / (survey.ranked[0].impact or 1), _STEPS)
    share, mark = f"{survey.impact_share(row):.1%}", _KEPT if row in preview.high else None
    return Cell(colour, f"{row.module}: {share} of the impact", share, mark)


def _layers(preview: Preview) -> Section:
    survey, rows = preview.survey, []
    for row in survey.ranked:
        shares = (f"{survey.impact_share(row):.1%}", f"{survey.work_share(row):.1%}")
        errors = ("-" if error is None else f"{error:.3f}" for error in map(row.errors.get, PASSES))
        rows.append(
            TableRow(row.module, (*shares, *errors, "keep high" if row in preview.high else ""))
        )
    headings = ("layer", "impact", "work", *map(str.title, PASSES), "")
    table = Table(headings, rows, left=(5,), terminal_rows=_TERMINAL_ROWS)
    if rest := survey.ranked[_TERMINAL_ROWS:]:
        table.note = f"all below the first {_TERMINAL_ROWS} have {survey.impact_share(*rest):.1%}"
    lead = "Impact and work are shares of the total; a pass's figure is its relative error."
    return Section("Layers by impact", lead, table)


def _notes(preview: Preview) -> Iterator[Fact]:
    survey = preview.survey
    if survey.is_in_nats and survey.ranked:
        divergence = f"a KL divergence of about {survey.impact:.2g} nats a token"
        yield Fact("impact", f"{divergence}, with no layer kept high")
    for why in dict.fromkeys(row.by_design for row in survey.rows if row.by_design):
        names = fold(row.module for row in survey.rows if row.by_design == why)
        yield Fact("by design", f"{some(names)} ({why})")
    yield from (Fact("note", note) for note in survey.notes)
