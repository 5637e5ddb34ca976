"""Compares each quantized GEMM of a window with the exact product of its operands."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..boundaries import OPTIMIZER, Boundaries, is_capturing
from ..events import DELAYED_SCALING_STEPS, INSPECTED
from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Gemms, Placed
from ..layers.owners import LINEAR, Layer
from ..operands.tap import Tap
from ..operands.te import TeGemm
from ..patching import FAILED, After
from ..record import Record
from .attention import Attention
from .experts import Experts
from .function_layers import FunctionLayers
from .gradient_sums import Count, GradientSums
from .memory import not_the_jobs, room_for_graphs, room_for_samples
from .of_te import TeSampler
from .results import Pass, Results
from .sampled_call import SampledCall
from .samples import spread
from .worst_calls import WorstCalls

_SHORT_OF_MEMORY = "memory"
# The part of the samples' room in which the worst calls are kept.
_KEPT_SHARE = 1 / 3


class Numerics(Instrument):
    """Judges the passes that earlier steps ran in low precision.

    In the inspected window that is every call, and the sums of their gradients. A look during
    warm-up, which only a script that ends early has a use for, takes the first call of each.
    """

    needs_whole_tensors = False

    def __init__(
        self, record: Record, gemms: Gemms, tap: Tap, sums: GradientSums, boundaries: Boundaries
    ) -> None:
        super().__init__(record)
        self._gemms, self._tap, self._sums, self._boundaries = gemms, tap, sums, boundaries
        self._results = Results(record, tap)
        self._functions = FunctionLayers(self._results, tap)
        self.attention = Attention(gemms, tap)
        self.experts = Experts(self._results, tap, self._offer)
        self._worst = WorstCalls(0)
        self._quantized: set[Layer] = set()
        self._is_thorough = self._adds_up = False
        self._window = ExitStack()

    def attach(self, window: Window, step: Step) -> None:
        results, self._is_thorough = self._results, window.phase == INSPECTED
        # A step of warm-up may still raise the job's own peak.
        if self._is_thorough and step.count > DELAYED_SCALING_STEPS:
            self._window.enter_context(not_the_jobs())
        results.wanted = {
            (forward.layer, _base(pass_)): call
            for call, forward, pass_ in self._gemms.kinds.values()
            if forward.layer.kind == LINEAR and call.is_low and pass_ != "unknown"
            if not forward.layer.is_freed()
        }
        self._quantized = {layer for layer, _ in results.wanted}
        if (room := room_for_samples() if results.wanted else 0) is None:
            results.give_up(results.wanted, _SHORT_OF_MEMORY)
        self._worst = WorstCalls(_KEPT_SHARE * (room or 0) if self._is_thorough else 0)
        self._tap.grafts.room = room_for_graphs(room)
        modules = self._functions.attach()
        self.experts.attach({layer for layer in self._quantized if layer.hides_operands})
        if results.wanted:
            self._tap.connect(self, modules)
        # Any other step may begin amid the sum of a gradient.
        self._adds_up = self._is_thorough and self._boundaries.sign == OPTIMIZER
        if self._adds_up:
            self._sums.attach(self._quantized)

    def before_gemm(self, gemm: Placed, operands: Any) -> After | None:
        key = layer, pass_ = gemm.forward.layer, _base(gemm.pass_)
        # The fused MLP runs some of its GEMMs as other layers do.
        operands = None if self.experts.judges(layer) else operands
        is_te, count, sampler = isinstance(operands, TeGemm), None, None
        if self._adds_up and layer in self._quantized:
            count = self._tap.quietly(self._sums.before_gemm, gemm, operands)
        if key in self._results.wanted and gemm.call.is_low:
            self._results.wanted[key] = gemm.call  # its recipe may have changed since
        if key in self._results.wanted and not is_te:
            return self._functions.before_gemm(key, gemm, operands)
        if key in self._results.wanted and gemm.call.is_low:
            sampler = TeSampler(self._tap, gemm.forward, pass_, operands)
        return partial(self._after_te_gemm, key, sampler, count) if sampler or count else None

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        self._functions.after_module(module, x, y)

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        if self._adds_up and not is_capturing():
            self._tap.quietly(self._sums.before_backward, outputs)

    def before_update(self, step: Step, optimizer: Any) -> None:
        if self._adds_up and not self._tap.grafts.has_skipped:
            self._tap.quietly(self._sums.before_update, optimizer)

    def on_error(self, error: Exception) -> None:
        self._adds_up = False  # a term may be missing
        if isinstance(error, torch.cuda.OutOfMemoryError):
            self._results.give_up(self._results.wanted, _SHORT_OF_MEMORY)
            self._tap.disconnect()
        else:
            self.record.note("The numbers could not be compared", error)

    def flush(self) -> None:
        self._functions.flush()
        if not self._tap.quietly(self._judge_worst):
            self._results.lose(self._worst.passes(), "failed")
        reason = _SHORT_OF_MEMORY if self._tap.grafts.has_skipped else "graphed"
        reason = reason if self._tap.consumer else "failed"
        for (layer, pass_), calls in self._tap.withheld.items():
            if self._results.calls(key := (layer, _base(pass_))):
                self._results.miss([key], reason, calls)
        for key, figures in self.attention.take().items():
            if figures:
                self._results.add(key, figures)
            else:
                self._results.note_unjudged(key, "attention")
        self._results.flush()
        self._sums.flush()

    def detach(self) -> None:
        self._results.clear()
        self._worst, self._quantized, self._adds_up = WorstCalls(0), set(), False
        self._functions.detach()
        self.experts.detach()
        self._sums.detach()
        spread.cache_clear()
        self._window.close()

    def _after_te_gemm(
        self, key: Pass, sampler: TeSampler | None, count: Count | None, result: Any
    ) -> None:
        calls: list[SampledCall] = []

        def sample(sampler: TeSampler) -> None:
            calls.extend(sampler.calls(result))
            self._worst.note_peaks(key, sampler.of_weight)
            for call in calls:
                self._offer(key, call)

        if result is FAILED:
            return
        if sampler and self._results.attempt(key, partial(sample, sampler)):
            self._results.see(key)
        if count:
            self._tap.quietly(count, result, calls)
        if not self._is_thorough:
            self._results.give_up([key], "failed")

    def _offer(self, key: Pass, call: SampledCall) -> None:
        self._results.add(key, *self._worst.offer(key, call))

    def _judge_worst(self) -> bool:
        for key, figures in self._worst.figures():
            self._results.add(key, figures)
        for key, figures in self._worst.peaks().items():
            self._results.extend(key, figures)
        return True


def _base(pass_: str) -> str:
    return "fprop" if pass_ == "recompute" else pass_
