"""Tells which layers a gauge holds against, in the same way for each rule of slow harm."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fp4audit.precision import UNKNOWN, is_low
from fp4audit.verdict.judge import Report
from fp4audit.watch.gauges import GAUGES
from fp4audit.watch.series import Point

# A layer is cleared once so many looks in a row lie below this part of the way to its limit.
_CALM_LOOKS, _CALM_SHARE = 3, 2 / 3


class Reading(NamedTuple):
    step: int
    value: float


class Harm(NamedTuple):
    layer: str
    over: Reading  # the latest that was over the limit
    latest: Reading
    limit: float


def harmed(
    points: Sequence[Point],
    report: Report,
    gauge: str,
    bounds: Callable[[str], tuple[float, float]],
) -> list[Harm]:
    """The worst first. `bounds` gives a layer's healthy value and its limit.

    The latest reading alone can raise a layer, so thinning cannot hide a harm that lasts.
    """
    looks = [(point.step, point.gauges.get(gauge, {})) for point in reversed(points)]
    layers = set().union(*(values for _, values in looks)) - _kept_high(report, gauge)
    found = []
    for layer in sorted(layers):
        healthy, limit = bounds(layer)
        calm, calm_looks = healthy + _CALM_SHARE * (limit - healthy), 0
        latest = None
        for reading in (Reading(step, values[layer]) for step, values in looks if layer in values):
            latest = latest or reading
            if reading.value > limit:
                found.append(Harm(layer, reading, latest, limit))
                break
            calm_looks = calm_looks + 1 if reading.value <= calm else 0
            if calm_looks == _CALM_LOOKS:
                break
    return sorted(found, key=lambda harm: -harm.latest.value)


def evidence(harms: Sequence[Harm], gauge: str, more: Callable[[str], str]) -> tuple[str, ...]:
    show = GAUGES[gauge].pattern.format
    return tuple(
        f"{layer}: {show(over.value)} in step {over.step:,}{more(layer)}"
        f"; the limit is {show(limit)}"
        + ("" if latest == over else f", and step {latest.step:,} had {show(latest.value)}")
        for layer, over, latest, limit in harms[:3]
    )


def _kept_high(report: Report, gauge: str) -> set[str]:
    """The layers that have left low precision, and so will give no reading that clears them."""
    gemms = [gemm for gemm in report.audit.gemms if gemm.base_pass in GAUGES[gauge].passes]
    low = {gemm.module for gemm in gemms if is_low(gemm.dispatched) or gemm.dispatched == UNKNOWN}
    return {gemm.module for gemm in gemms if gemm.module and gemm.module not in low}
