"""What the probe and the process that started the job agree on."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

PLAN_VARIABLE = "FP4AUDIT_PLAN"
LOADED_MARKER = "loaded"
RECORD_SUFFIX = ".jsonl"
CUBLASLT_SUFFIX = ".cublaslt.log"
KINETO_SUFFIX = ".kineto.json"

# nsys records while this range is open.
CAPTURE_RANGE = "fp4audit"
# "fp4audit gemm 12 7,8" is call site 12, whose weights came from casts 7 and 8.
LABEL = re.compile(r"fp4audit (gemm|cast|step|optimizer) (\d+)(?: ([\d,]+))?")

WARMUP, MEASURED, UNTRACED, INSPECTED = "warmup", "measured", "untraced", "inspected"


def label(kind: str, number: int, weight_casts: Sequence[int] = ()) -> str:
    text = f"fp4audit {kind} {number}"
    return f"{text} {','.join(map(str, weight_casts))}" if weight_casts else text


@dataclass(frozen=True)
class Plan:
    folder: str
    profiler: str
    warmup: int = 3
    steps: int = 5
    untraced: int = 3
    step_on: str | None = None
    references: bool = True
    wraps_launcher: bool = True  # false if a launcher started one fp4audit for each rank

    @property
    def last_traced_step(self) -> int:
        return self.warmup + self.steps

    @property
    def total_steps(self) -> int:
        # Looking at gradients costs time, so it gets a step of its own.
        return self.last_traced_step + self.untraced + 1

    def phase(self, step: int) -> str:
        """The phase of a step, counted from 1."""
        if step <= self.warmup:
            return WARMUP
        if step <= self.last_traced_step:
            return MEASURED
        return UNTRACED if step < self.total_steps else INSPECTED

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Plan":
        return cls(**json.loads(text))
