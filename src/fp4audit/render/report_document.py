"""Describes the report of `check` and `report`."""

from collections.abc import Iterator

from fp4audit.audit.model import Audit
from fp4audit.checks import dgrad_slowdown, quantization_dominated
from fp4audit.render import summary
from fp4audit.render.document import Document, Section
from fp4audit.render.facts import facts
from fp4audit.render.layer_rows import LayerGroup, layer_groups, layer_table
from fp4audit.render.marks import Marks
from fp4audit.render.step_gain import StepGain
from fp4audit.verdict.judge import Report

_MOST_LINES, _MOST_LAYER_ROWS = 60, 100


def describe(report: Report) -> Document:
    audit, marks = report.audit, Marks(report)
    # A median over many layers would hide the few that a warning is about.
    slow = [marks.named_by(rule.RULE) for rule in (quantization_dominated, dgrad_slowdown)]
    groups = layer_groups(report, marks, lambda module: tuple(module in each for each in slow))
    layers = layer_table(groups).cut(_MOST_LAYER_ROWS)
    figures, gain = list(facts(report)), list(StepGain(report).facts())
    return Document(
        "fp4audit",
        summary.run_facts(audit),
        report.verdict,
        summary.reason(report),
        [
            lambda: _charts(report, marks, groups),
            Section("Layers by pass", table=layers, has_heading=False, is_folded=True),
            Section("The run", facts=figures, has_heading=False),
            Section("Does it pay?", facts=gain, has_heading=False),
            lambda: _evidence(audit, marks),
        ],
        summary.notices(report.findings, report.gaps, has_ranks=len(audit.ranks) > 1),
        tiles=[fact for fact in figures + gain if fact.figure],
        constructed=summary.constructed_notice(audit.run.constructed),
        terminal_lines=_MOST_LINES,
    )


def _charts(report: Report, marks: Marks, groups: list[LayerGroup]) -> Iterator[Section]:
    from fp4audit.render.html.audit_charts import charts  # brings numpy, which text does not need

    return charts(report, marks, groups)


def _evidence(audit: Audit, marks: Marks) -> Iterator[Section]:
    from fp4audit.render.html.audit_charts import evidence

    return evidence(audit, marks)
