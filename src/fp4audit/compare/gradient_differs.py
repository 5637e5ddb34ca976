"""In `compare`: on the same weights and data, a layer's gradient is far from the base's.

A layer's error is the length of the difference between the two gradients, over that of the base's.
Rounding gives all layers about the same: under 0.1 in FP8, and about 0.2 in NVFP4. A layer stands
out if its error is over `min_error` and over `max_ratio` times the median layer's, or if it is over
`max_error`. Rounding also sends some tokens to other experts, so experts and routers may have up to
`max_routed_error`. Any layer stands out whose gradient's length is off by more than `min_error`. A
factor that all layers share, as from clipping or loss scaling, is taken out first.

The weights count as the same if the median layer's differ by at most `max_weight_difference`, and
none by over ten times that. Where no step has the same weights and data, the rule is not judged and
a note says why. It cannot find a fault that the base shares.
"""

import shlex

from fp4audit.compare.results import Comparison, LayerGradient
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.wording import count

RULE = "gradient-differs"
_PARALLEL_COSINE = 0.9


def check(result: Comparison) -> Results:
    gradients = result.gradients
    if gradients.why_not and not gradients.layers:
        yield Unjudged(f"The gradients are not compared: {gradients.why_not}.")
    if not (layers := [each for each in gradients.layers if each.stands_out]):
        return
    worst = max(layers, key=lambda each: each.error)
    yield Finding(
        RULE,
        f"the gradients of {len(layers)} of {count(len(gradients.layers), 'layer')} are far from "
        "the base's, on the same weights and data",
        Where(tuple(each.module for each in layers)),
        cause=_cause(layers),
        evidence=(
            f"in step {gradients.step}, {worst.module} has error {worst.error:.2f} and gain "
            f"{worst.gain:.2f}; the median error is {gradients.median_error:.2f}",
        ),
        fix=f"`fp4audit report {shlex.quote(result.candidate.name)}` names any wrong GEMM; "
        "if it has none, look at what the job does to these gradients",
    )


def _cause(layers: list[LayerGradient]) -> str | None:
    are_scaled = [each.gain >= _PARALLEL_COSINE * each.length for each in layers]
    if not all(are_scaled):
        return None if any(are_scaled) else "they point another way, which no factor explains"
    least, most = (f"{end(each.gain for each in layers):.2f}" for end in (min, max))
    return f"they are the base's times {least if least == most else f'{least} to {most}'}"
