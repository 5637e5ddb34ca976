"""What every format says of the numbers that the GEMMs gave."""

from collections.abc import Iterator

from fp4audit.audit.model import OPERANDS, Numbers
from fp4audit.verdict.judge import Report

_FIGURES = ("error", "recipe_error", "scaled_error", "drift", "gain", "staleness", "unjudged")


def facts(report: Report) -> Iterator[tuple[str, str]]:
    """The worst layer of each pass."""
    for row in worst_by_pass(report.diagnosis.judged):
        figures = f"{row.error:.3f} (its recipe gives {row.recipe_error or 0:.3f})"
        yield "numbers", f"worst {row.pass_.title()} error {figures} in {row.module}"


def worst_by_pass(rows: list[Numbers]) -> Iterator[Numbers]:
    for name in OPERANDS:
        if own := [row for row in rows if row.pass_ == name]:
            yield max(own, key=lambda row: row.error or 0)


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    """What was not judged, where that is too little for a gap to tell of it."""
    if report.numbers_gaps or not report.coverage.share:
        return
    for obstacle in report.coverage.obstacles:
        yield "unjudged", f"the numbers {report.coverage.describe(obstacle)}; {obstacle.fix}"


def as_json(row: Numbers) -> dict[str, object]:
    identity = {"rank": row.rank, "module": row.module, "pass": row.pass_}
    operands = [] if row.unjudged else [operand._asdict() for operand in row.operands]
    return identity | {key: getattr(row, key) for key in _FIGURES} | {"operands": operands}
