"""Compares each quantized GEMM of a window with the exact product of its operands."""

from functools import partial
from typing import Any

import torch

from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Gemms, Placed
from ..layers.owners import LINEAR
from ..operands.tap import Tap
from ..operands.te import TeGemm
from ..patching import FAILED, After
from ..record import Record
from .function_layers import FunctionLayers
from .of_te import TeComparison
from .results import Pass, Results

_LOW = ("fp8", "mxfp8", "nvfp4", "mxfp4")
_SHORT_OF_MEMORY = "memory"
# What must be free beyond the job's own peak: a share of that, and room for one comparison.
_SPARE_SHARE, _SPARE_BYTES = 0.03, 256 << 20


class Numerics(Instrument):
    """Judges every call of each layer's pass that earlier steps ran in low precision."""

    needs_whole_tensors = False

    def __init__(self, record: Record, gemms: Gemms, tap: Tap) -> None:
        super().__init__(record)
        self._gemms, self._tap = gemms, tap
        self._results = Results(record, tap)
        self._functions = FunctionLayers(self._results, tap)

    def attach(self, window: Window, step: Step) -> None:
        results = self._results
        results.wanted = {
            (forward.layer, _base(pass_)): call
            for call, forward, pass_ in self._gemms.kinds.values()
            if forward.layer.kind == LINEAR and call.precision in _LOW and pass_ != "unknown"
        }
        if results.wanted and not _has_room():
            results.give_up(results.wanted, _SHORT_OF_MEMORY)
        modules = self._functions.attach()
        if results.wanted:
            self._tap.connect(self, modules)

    def before_gemm(self, gemm: Placed, operands: Any) -> After | None:
        key = layer, pass_ = gemm.forward.layer, _base(gemm.pass_)
        if key not in self._results.wanted:
            return None
        if isinstance(operands, TeGemm) and gemm.call.precision in _LOW:
            comparison = TeComparison(self._tap, layer, pass_, operands)
            return partial(self._after_te_gemm, key, comparison)
        return self._functions.before_gemm(key, gemm, operands)

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        self._functions.after_module(module, x, y)

    def on_error(self, error: Exception) -> None:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            self._results.give_up(self._results.wanted, _SHORT_OF_MEMORY)
            self._tap.disconnect()
        else:
            self.record.note("The numbers could not be compared", error)

    def flush(self) -> None:
        self._functions.flush()
        self._results.flush()

    def detach(self) -> None:
        self._results.wanted = {}
        self._functions.detach()

    def _after_te_gemm(self, key: Pass, comparison: TeComparison, result: Any) -> None:
        if result is not FAILED:
            self._results.judge(key, partial(comparison.figures, result))


def _base(pass_: str) -> str:
    return "fprop" if pass_ == "recompute" else pass_


def _has_room() -> bool:
    if not torch.cuda.is_initialized():
        return True
    (free, total), peak = torch.cuda.mem_get_info(), torch.cuda.max_memory_allocated()
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)()
    room = min(free + torch.cuda.memory_reserved(), allowed)
    return bool(room - peak > _SPARE_BYTES + _SPARE_SHARE * peak)
