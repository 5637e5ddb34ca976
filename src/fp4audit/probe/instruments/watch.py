"""Decides which GEMMs are worth recording once the trace has ended.

The untraced steps are timed, so a GEMM that runs as its like have always run costs one lookup.
"""

import torch

from ..events import INSPECTED, UNTRACED
from ..instrument import FINISHED, Instrument

_NONE: set[str] = set()


class Watch(Instrument):
    def __init__(self) -> None:
        self.is_relaxed = False
        self.is_over = False
        self._precisions: dict[tuple[int, int], set[str]] = {}

    def learn(self, inputs: int, outputs: int, precision: str) -> None:
        for features in ((inputs, outputs), (outputs, inputs)):
            self._precisions.setdefault(features, set()).add(precision)

    def skips(self, m: int, k: int, n: int, precision: str) -> bool:
        """Whether all layers of this size have only ever run in this precision."""
        if not self.is_relaxed:
            return self.is_over
        # One of a new size that autograd records is recorded too, so that its backward can be told.
        if (k, n) not in self._precisions and torch.is_grad_enabled():
            return False
        seen = self._seen(m, k, n)
        return len(seen) == 1 and precision in seen

    def expects(self, m: int, k: int, n: int, precision: str) -> bool:
        return self.is_relaxed and precision in self._seen(m, k, n)

    def enter(self, phase: str) -> None:
        if phase in (UNTRACED, INSPECTED, FINISHED):
            self.is_relaxed, self.is_over = phase == UNTRACED, phase == FINISHED

    def _seen(self, m: int, k: int, n: int) -> set[str]:
        # A layer's features are K and N, but in its Wgrad they are M and N.
        return self._precisions.get((k, n), _NONE) | self._precisions.get((m, n), _NONE)
