"""Compares each quantized GEMM of a window with the exact product of its operands."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .. import events
from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Call, Gemms, Placed
from ..layers.owners import LINEAR, Layer
from ..operands.functions import Edges, Gradients, is_linear
from ..operands.tap import Tap
from ..operands.te import TeGemm
from ..patching import FAILED, After
from ..record import Record
from .comparison import Figures
from .of_functions import FunctionComparison
from .of_te import TeComparison
from .samples import UnseenError

Pass = tuple[Layer, str]
_LOW = ("fp8", "mxfp8", "nvfp4", "mxfp4")
_PASSES = ("fprop", "dgrad", "wgrad")
_SHORT_OF_MEMORY = "memory"
# What must be free beyond the job's own peak: a share of that, and room for one comparison.
_SPARE_SHARE, _SPARE_BYTES = 0.03, 256 << 20


class Numerics(Instrument):
    """Judges the first call of each layer's pass that earlier windows saw in low precision."""

    needs_whole_tensors = False

    def __init__(self, record: Record, gemms: Gemms, tap: Tap) -> None:
        super().__init__(record)
        self._gemms, self._tap = gemms, tap
        self._pending: dict[Pass, Call] = {}
        self._functions: dict[int, tuple[Layer, FunctionComparison]] = {}  # by the module's id
        self._is_needed: dict[Pass, bool] = {}  # whether any call had a use for this gradient
        self._measured: list[tuple[Pass, list[str], Any]] = []

    def attach(self, window: Window, step: Step) -> None:
        self._pending = {
            (forward.layer, _base(pass_)): call
            for call, forward, pass_ in self._gemms.kinds.values()
            if forward.layer.kind == LINEAR and call.precision in _LOW and pass_ != "unknown"
        }
        if self._pending and not _has_room():
            self._give_up(list(self._pending), _SHORT_OF_MEMORY)
        calls: dict[Layer, dict[str, Call]] = defaultdict(dict)
        for (layer, pass_), call in self._pending.items():
            if call.backend != "te":
                calls[layer][pass_] = call
        for layer, own in calls.items():
            if layer.compiled or layer.suffix or not is_linear(layer.owner()):
                reason = "compiled" if layer.compiled else "not-a-product"
                self._give_up([(layer, pass_) for pass_ in own], reason)
            else:
                self._functions[id(layer.owner())] = layer, FunctionComparison(own)
        if self._pending:
            self._tap.connect(self, [layer.owner() for layer, _ in self._functions.values()])

    def before_gemm(self, gemm: Placed, operands: Any) -> After | None:
        key = layer, pass_ = gemm.forward.layer, _base(gemm.pass_)
        if key not in self._pending:
            return None
        if isinstance(operands, TeGemm) and gemm.call.precision in _LOW:
            comparison = TeComparison(self._tap, layer, pass_, operands)
            return partial(self._after_te_gemm, key, comparison)
        if pass_ == "fprop" and (function := self._functions.get(id(layer.owner()))):
            return partial(self._tap.quietly, function[1].keep_product, operands)
        return None

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        layer, comparison = self._functions[id(module)]
        if not (keys := [(layer, pass_) for pass_ in _PASSES if (layer, pass_) in self._pending]):
            return
        try:
            edges, samples = Edges(module, x, y), comparison.samples(x, module.weight)
        except UnseenError as reason:
            self._give_up(keys, str(reason))
            return

        def backward(gradients: Gradients) -> None:
            for pass_, other in zip(("wgrad", "dgrad"), samples, strict=False):
                if needs[pass_]:
                    measure = partial(comparison.backward, pass_, other, gradients)
                    self._judge((layer, pass_), measure)
            samples.clear()

        (inputs, weight), needs = samples, edges.needs
        for pass_, is_needed in needs.items():
            self._is_needed[layer, pass_] = is_needed or self._is_needed.get((layer, pass_), False)
        self._judge((layer, "fprop"), partial(comparison.fprop, inputs, weight, edges, y))
        edges.on_backward(self._tap, backward)

    def on_error(self, error: Exception) -> None:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            self._give_up(list(self._pending), _SHORT_OF_MEMORY)
        else:
            self.record.note("The numbers could not be compared", error)

    def flush(self) -> None:
        self._give_up(
            [key for key, is_needed in self._is_needed.items() if not is_needed], "discarded"
        )
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            for (layer, pass_), names, values in self._measured:
                pairs = zip(names, values.tolist(), strict=True)
                figures = {name: value if math.isfinite(value) else None for name, value in pairs}
                self.record.write(events.Numbers(layer.id, pass_, figures))
        self._measured.clear()

    def detach(self) -> None:
        self._pending.clear()
        self._functions.clear()
        self._is_needed.clear()

    def _after_te_gemm(self, key: Pass, comparison: TeComparison, result: Any) -> None:
        if result is not FAILED:
            self._judge(key, partial(comparison.figures, result))

    def _judge(self, key: Pass, measure: Callable[[], list[Figures]]) -> None:
        """Measure a layer's pass, unless that has been done. Each group has figures of its own."""

        def work() -> None:
            try:
                for figures in measure():
                    values = torch.stack([each.float().reshape(()) for each in figures.values()])
                    self._measured.append((key, list(figures), values))
                self._finish(key)
            except UnseenError as reason:
                self._give_up([key], str(reason))

        if key in self._pending:
            self._tap.quietly(work)
            self._give_up([key], "failed")

    def _give_up(self, keys: list[Pass], reason: str) -> None:
        for key in keys:
            if key in self._pending:
                self.record.write(events.Numbers(key[0].id, key[1], unjudged=reason))
                self._finish(key)

    def _finish(self, key: Pass) -> None:
        del self._pending[key]
        if not self._pending:
            self._tap.disconnect()


def _base(pass_: str) -> str:
    return "fprop" if pass_ == "recompute" else pass_


def _has_room() -> bool:
    if not torch.cuda.is_initialized():
        return True
    (free, total), peak = torch.cuda.mem_get_info(), torch.cuda.max_memory_allocated()
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)()
    room = min(free + torch.cuda.memory_reserved(), allowed)
    return bool(room - peak > _SPARE_BYTES + _SPARE_SHARE * peak)
