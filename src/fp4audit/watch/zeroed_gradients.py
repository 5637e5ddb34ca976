"""In `watch`: weight gradients are zero where the exact products' are not.

A channel whose weights are some thirty times smaller than its neighbours' is flushed whole by
NVFP4, where 16 x 16 weights share a scale. It then gets no gradient, and cannot recover. Each
GEMM's error looks normal, since such channels hold next to none of the norm.

The rule fires where over `max_share` of a layer's sampled Wgrad is zero through quantization. That
counts the values that Wgrad itself sets to zero. It also counts those that are zero in Wgrad's
exact product too, up to the share of channels that the layer's Fprop and Dgrad have set to zero.
A model's own zeros, such as a dead ReLU's, do not count, nor do terms that a sum rounds away, which
are for `lossy-accumulation`.

One look raises the warning. It clears once three looks in a row are below two thirds of the limit,
or when the layer's Wgrad runs in high precision.
"""

from collections.abc import Sequence

from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.verdict.judge import Report
from fp4audit.watch.harm import evidence, harmed
from fp4audit.watch.series import Point
from fp4audit.wording import count

RULE = "zeroed-gradients"


def check(points: Sequence[Point], report: Report) -> Results:
    limit = report.settings.of(RULE)["max_share"]
    if not (harms := harmed(points, report, "zeroed", lambda _: (0.0, limit))):
        return
    lost: dict[str, float] = {}  # the share of each weight's channels
    for row in report.diagnosis.judged:
        if row.pass_ in ("fprop", "dgrad") and (row.right_lost or 0) > limit:
            lost[row.module] = max(lost.get(row.module, 0.0), row.right_lost or 0)

    def channels(layer: str) -> str:
        share = lost.get(layer)
        return f", and its weight's cast loses {share:.0%} of the channels" if share else ""

    yield Finding(
        RULE,
        f"quantization sets weight gradients to zero in {count(len(harms), 'layer')}",
        Where(tuple(sorted(harm.layer for harm in harms)), ("wgrad",)),
        "weak channels of the weight share their scales with strong ones, and are flushed"
        if harms[0].layer in lost
        else None,
        evidence(harms, "zeroed", channels),
        fix="run these layers in a format with more range, such as MXFP8, or in BF16",
    )
