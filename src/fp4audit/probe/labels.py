"""The labels of the ranges that the probe puts into a trace."""

import re
from collections.abc import Sequence

# nsys records while this range is open.
CAPTURE_RANGE = "fp4audit"
# "fp4audit gemm 12 7,8" is call site 12, whose weights came from casts 7 and 8.
# "fp4audit collective 3 4" carries the collectives 3 and 4 in one call.
LABEL = re.compile(r"fp4audit (gemm|cast|step|optimizer|collective) (\d+)(?: ([\d,]+))?")


def label(kind: str, number: int, weight_casts: Sequence[int] = ()) -> str:
    text = f"fp4audit {kind} {number}"
    return f"{text} {','.join(map(str, weight_casts))}" if weight_casts else text
