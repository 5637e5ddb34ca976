"""A map of each quantized GEMM's error, by layer and pass."""

from collections import defaultdict
from functools import partial

from fp4audit.audit.model import Numbers
from fp4audit.checks import wrong_result
from fp4audit.render.html.heat_map import UNJUDGED, ByPass, Cell, HeatMap, heat, heat_names, map_of
from fp4audit.render.marks import WAIVED, Mark, urgency
from fp4audit.verdict.judge import Report
from fp4audit.verdict.numbers import describe

_WRONG = Mark("wrong result", "!", is_fault=True)
_STEPS = (0.025, 0.05, 0.1, 0.2)


def error_map(report: Report) -> HeatMap | None:
    modules: dict[str | None, ByPass[Numbers]] = defaultdict(lambda: defaultdict(list))
    for row in report.audit.numerics if report.diagnosis.judged else []:
        modules[row.module][row.pass_].append(row)
    marks = {
        module: WAIVED if finding in report.waived else _WRONG
        for finding in report.findings
        if finding.rule == wrong_result.RULE
        for module in finding.where.modules
    }
    return map_of(modules, partial(_cell, report, marks), heat_names(_STEPS, "{:g}"))


def _cell(report: Report, marks: dict[str, Mark], rows: list[Numbers]) -> Cell:
    """Shows the worst rank or expert."""

    def mark_of(row: Numbers) -> Mark | None:
        return marks.get(row.module) if report.diagnosis.is_wrong(row) else None

    row = max(rows, key=lambda x: (x.error is not None, urgency(mark_of(x)), x.error or 0))
    if row.error is None:
        why, _ = report.coverage.words(row.unjudged or "unrecorded")
        return Cell(UNJUDGED, f"{row.module}, {row.pass_.title()}: {why}", "-")
    title = describe(row) + (f", on rank {row.rank}" if len(report.audit.ranks) > 1 else "")
    return Cell(heat(row.error, _STEPS), title, f"{row.error:.3f}", mark_of(row))
