"""Gives each GEMM and each cast a range in the trace, and each GEMM call site a record."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .callers import Callers, callers
from .hooks import After
from .layers import Layer, Layers
from .profilers import Profiler
from .protocol import label
from .record import Record
from .tape import Forward, Scope, Tape


class Call(NamedTuple):
    """What a library was given. M, K and N are those of the product itself."""

    backend: str  # te, torch or emulated
    m: int
    k: int
    n: int
    precision: str
    operands: str  # "e5m2 x e4m3"
    scaling: str | None = None
    groups: int = 1
    on_gpu: bool = True


class _Thread(threading.local):
    in_range = False


class Gemms:
    def __init__(self, record: Record, profiler: Profiler) -> None:
        self.layers = Layers()
        self.tape = Tape()
        self.scopes = [Scope()]
        self.thread = _Thread()
        self._record = record
        self._profiler = profiler
        self._sites: dict[tuple[Any, ...], int] = {}
        self._sources: dict[tuple[Layer, Scope, bool, bool], str | None] = {}
        self._cast_numbers = itertools.count()
        self._cast_of_output: dict[int, int] = {}

    def forward(
        self, call: Call, layer: Layer, where: Callers, weights: Sequence[Any] = ()
    ) -> After:
        owner, scope, source = layer.owner(), self.scopes[-1], where.source
        recomputed = torch._C._current_autograd_node() is not None
        evaluating = owner is not None and not owner.training
        if where.is_partial:
            # Reading the whole stack is the dearest part of a hook, and finds the same line again.
            if (key := (layer, scope, recomputed, evaluating)) not in self._sources:
                self._sources[key] = callers().source
            source = self._sources[key]
        forward = Forward(layer, call.m, call.k, call.n, scope, source, recomputed, evaluating)
        self.tape.add(forward, owner)
        made = self._cast_of_output
        casts = [made.pop(id(weight)) for weight in weights if id(weight) in made]
        return self.open(call, forward, "recompute" if recomputed else "fprop", casts)

    def unmatched(self, call: Call, layer: Layer, pass_: str, where: Callers) -> After:
        """A GEMM outside the forward pass that has no forward GEMM."""
        m, k, n = call.m, call.k, call.n
        tokens, k, n = {"dgrad": (m, n, k), "wgrad": (k, m, n)}.get(pass_, (m, k, n))
        return self.open(call, Forward(layer, tokens, k, n, self.scopes[-1], where.source), pass_)

    def open(
        self, call: Call, forward: Forward, pass_: str, weight_casts: Sequence[int] = ()
    ) -> After:
        captured = call.on_gpu and torch.cuda.is_current_stream_capturing()
        key = (call, forward, pass_, captured)
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = len(self._sites)
            m, k, n = forward.shape_of(pass_)
            self._record.write(
                "site",
                **call._asdict() | {"m": m, "k": k, "n": n, "pass": pass_},
                id=site,
                layer=forward.layer.id,
                scope=forward.scope._asdict(),
                source=forward.source,
                recomputed=forward.recomputed,
                evaluating=forward.evaluating,
                captured=captured,
            )
        self._profiler.push(label("gemm", site, weight_casts))
        self.thread.in_range = True
        return self._leave

    def cast(self, *, may_be_skipped: bool = False) -> After | None:
        """Enclose a quantization, and remember its outputs for the GEMM that takes them."""
        if self.thread.in_range:
            return None
        number = next(self._cast_numbers)
        self._profiler.push(label("cast", number))
        self.thread.in_range = True

        def after(result: Any) -> None:
            self._leave(result)
            for output in result if isinstance(result, (list, tuple)) else [result]:
                if may_be_skipped:
                    self._cast_of_output.pop(id(output), None)
                else:
                    self._cast_of_output[id(output)] = number

        return after

    def forward_shapes(self) -> dict[tuple[int, int, int, int], set[str]]:
        """Tokens, inputs, outputs and groups of each linear layer, with the precisions seen."""
        shapes: dict[tuple[int, int, int, int], set[str]] = {}
        for call, forward, _, _ in self._sites:
            if forward.layer.kind == "linear":
                shape = (forward.tokens, forward.k, forward.n, call.groups)
                shapes.setdefault(shape, set()).add(call.precision)
        return shapes

    def recipes_in_force(self) -> set[str | None]:
        return {forward.scope.recipe for _, forward, _, _ in self._sites}

    def forget_sources(self) -> None:
        """Setting up may call a layer from other lines than training does."""
        self._sources.clear()

    def end_step(self) -> None:
        self._cast_of_output.clear()
        self.layers.forget_addresses()

    def _leave(self, _result: Any) -> None:
        self.thread.in_range = False
        self._profiler.pop()


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
