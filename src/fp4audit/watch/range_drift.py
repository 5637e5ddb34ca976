"""In `watch`: a layer flushes or clips a far larger share of its values than at first.

Tensors drift as a model trains, and may leave the range that a recipe's scales can follow. The
figure is that of the layer's worst operand, pass and rank, and it is held against the first look.
Tokens that a model has learnt have next to no gradient, and flushing that does no harm. So a
gradient's flushed values count only in Wgrad, and only above 1% of their channel's usual size.

NVFP4 flushes a tenth of the values from the start, and healthy training may triple that within a
few hundred steps. So a share may grow to `max_ratio` times the first look's, plus `flushed_slack`
or `clipped_slack`, but by no more than `max_growth`. A layer that the first look lacks starts from
its own earliest figure, or from that look's worst layer if that is lower. Only scales that serve a
whole tensor are seen to clip.

One look raises the warning. It clears once three looks in a row are a third of the way back from
the limit, or when the layer runs in high precision. It does not predict divergence.
"""

from collections.abc import Sequence

from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.verdict.judge import Report
from fp4audit.watch.gauges import GAUGES
from fp4audit.watch.harm import evidence, harmed
from fp4audit.watch.series import Point
from fp4audit.wording import count

RULE = "range-drift"
_FIXES = {
    "flushed": "look for growing outliers in these layers; use a recipe with finer scales or more "
    "bits for them, or keep them in higher precision",
    "clipped": "take each scale from the tensor itself, as Float8CurrentScaling does, or give "
    "delayed scaling a margin",
}


def check(points: Sequence[Point], report: Report) -> Results:
    for gauge in _FIXES:
        yield from _check(points, report, gauge)


def _check(points: Sequence[Point], report: Report, gauge: str) -> Results:
    limits, starts = report.settings.of(RULE), _starts(points, gauge)

    def bounds(layer: str) -> tuple[float, float]:
        start = starts[layer]
        by_ratio = limits["max_ratio"] * start + limits[f"{gauge}_slack"]
        return start, min(by_ratio, start + limits["max_growth"])

    if harms := harmed(points, report, gauge, bounds):
        show = GAUGES[gauge].pattern.format
        yield Finding(
            RULE,
            f"the share of {gauge} values has grown in {count(len(harms), 'layer')}",
            Where(tuple(sorted(harm.layer for harm in harms))),
            evidence=evidence(harms, gauge, lambda layer: f", up from {show(starts[layer])}"),
            fix=_FIXES[gauge],
            kind=gauge,
        )


def _starts(points: Sequence[Point], gauge: str) -> dict[str, float]:
    """Only the first look is sure to outlast thinning, so no start lies above its worst layer."""
    looks = [values for point in points if (values := point.gauges.get(gauge))]
    most = max(looks[0].values()) if looks else 0.0
    earliest: dict[str, float] = {}
    for values in reversed(looks):
        earliest |= values
    return {layer: min(value, most) for layer, value in earliest.items()}
