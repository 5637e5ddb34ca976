"""Each run's losses, gradient norms and errors."""

import statistics

from fp4audit.audit.model import OPERANDS, Audit
from fp4audit.compare.results import Comparison, PassError, Side
from fp4audit.verdict.coverage import percent


def by_step(audit: Audit, figure: str) -> dict[int, float]:
    """A figure by step, of the first rank that has it. In a pipeline only the last has a loss."""
    known = [step for step in audit.steps if getattr(step, figure) is not None]
    rank = min((step.rank for step in known), default=None)
    return {step.step: getattr(step, figure) for step in known if step.rank == rank}


def errors(audit: Audit) -> dict[str, PassError]:
    found = {}
    for name in OPERANDS:
        if rows := [row for row in audit.numerics if row.pass_ == name and row.error is not None]:
            worst = max(rows, key=lambda row: row.error or 0)
            median = statistics.median(row.error or 0 for row in rows)
            found[name] = PassError(median, worst.error or 0, worst.recipe_error or 0, worst.module)
    return found


def absent(comparison: Comparison) -> str | None:
    base, candidate, gradients = comparison.base, comparison.candidate, comparison.gradients
    figures = {
        "losses": base.losses or candidate.losses,
        "gradient norms": base.gradient_norms or candidate.gradient_norms,
        "errors of quantized GEMMs": base.errors or candidate.errors,
        "sketches of gradients": gradients.layers or gradients.why_not,
    }
    names = [name for name, known in figures.items() if not known]
    return f"Neither run has {' or '.join(names)}." if names else None


def table(base: Side, candidate: Side) -> list[tuple[str, str, str]]:
    """A label, and what each run has for it."""
    rows = []
    for step in sorted(base.gradient_norms.keys() | candidate.gradient_norms.keys()):
        one, other = (side.gradient_norms.get(step) for side in (base, candidate))
        rows.append((f"gradient norm, step {step}", _norm(one), _norm(other)))
    for name in (name for name in OPERANDS if name in base.errors | candidate.errors):
        both = _error(base.errors.get(name)), _error(candidate.errors.get(name))
        rows.append((f"{name.title()} error", *both))
    if base.numbers_judged is not None or candidate.numbers_judged is not None:
        rows.append(("quantized work judged", _judged(base), _judged(candidate)))
    return rows


def _judged(side: Side) -> str:
    return "-" if side.numbers_judged is None else percent(side.numbers_judged)


def _norm(norm: float | None) -> str:
    return "-" if norm is None else f"{norm:#.4g}"


def _error(error: PassError | None) -> str:
    if error is None:
        return "-"
    return f"median {error.median:.3f}, worst {error.worst:.3f} (recipe {error.recipe:.3f})"
