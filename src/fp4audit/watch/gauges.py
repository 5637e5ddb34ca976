"""The few figures that are kept of each look, by layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fp4audit.audit.model import Audit, Numbers

_PASSES = ("fprop", "dgrad", "wgrad")
# Stands for a result that is not finite, which JSON could not hold.
_MOST = 1e6


class Gauge(NamedTuple):
    title: str
    passes: tuple[str, ...]
    read: Callable[[Numbers], float | None]
    pattern: str  # formats a value
    levels: tuple[float, ...]  # at which a map changes its colour


def _error_ratio(row: Numbers) -> float | None:
    # What the recipe holds exactly has no error to divide by.
    return (row.error or 0) / max((row.recipe_error or 0) + (row.drift or 0), 0.01)


def _flushed(row: Numbers) -> float | None:
    # Dgrad's share of the gradient counts learnt tokens too. Wgrad's leaves those out.
    return _larger(None if row.pass_ == "dgrad" else row.left_flushed, row.right_flushed)


def _clipped(row: Numbers) -> float | None:
    return _larger(row.left_clipped, row.right_clipped)


def _larger(left: float | None, right: float | None) -> float | None:
    return left if right is None or (left or 0) > right else right


GAUGES = {
    "error": Gauge(
        "Error over the recipe's", _PASSES, _error_ratio, "{:.2f}x", (1.1, 1.25, 1.5, 3)
    ),
    "flushed": Gauge("Values flushed to zero", _PASSES, _flushed, "{:.1%}", (0.02, 0.2, 0.4, 0.6)),
    "clipped": Gauge("Values clipped", _PASSES, _clipped, "{:.2%}", (0.0005, 0.002, 0.005, 0.02)),
    "zeroed": Gauge(
        "Weight gradients zeroed",
        ("wgrad",),
        lambda row: row.zeroed,
        "{:.1%}",
        (0.005, 0.02, 0.04, 0.08),
    ),
    "kurtosis": Gauge(
        "Kurtosis of inputs", ("fprop",), lambda row: row.kurtosis, "{:,.1f}", (5, 20, 100, 500)
    ),
}


def gauges(audit: Audit) -> dict[str, dict[str, float]]:
    """By gauge and layer, the worst of all ranks and passes. What was not measured is left out."""
    found: dict[str, dict[str, float]] = {}
    judged = [row for row in audit.numerics if row.error is not None]
    for name, (_, passes, read, *_) in GAUGES.items():
        worst: dict[str, float] = {}
        for row in judged:
            value = read(row) if row.pass_ in passes else None
            if value is not None and not value <= worst.setdefault(row.module, 0.0):
                worst[row.module] = value if math.isfinite(value) else math.inf
        if worst:
            found[name] = {module: _rounded(value) for module, value in worst.items()}
    return found


def _rounded(value: float) -> float:
    return round(float(f"{min(value, _MOST):.3g}"), 4)
