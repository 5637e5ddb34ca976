"""Gives each GEMM and each cast a range in the trace, and each GEMM call site a record."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .callers import Callers
from .hooks import After
from .layers import Layer, Layers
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
    def __init__(self, record: Record, open_range: Callable[[str], Callable[[], Any]]) -> None:
        self.layers = Layers()
        self.tape = Tape()
        self.scopes = [Scope()]
        self.thread = _Thread()
        self._record = record
        self._open_range = open_range
        self._sites: dict[tuple[Any, ...], int] = {}
        self._cast_numbers = itertools.count()
        self._cast_of_output: dict[int, int] = {}

    def forward(
        self, call: Call, layer: Layer, where: Callers, weights: Sequence[Any] = ()
    ) -> After:
        owner = layer.owner()
        forward = Forward(
            layer,
            call.m,
            call.k,
            call.n,
            self.scopes[-1],
            where.source,
            recomputed=torch._C._current_autograd_node() is not None,
            evaluating=owner is not None and not owner.training,
        )
        self.tape.add(forward)
        casts = (self._cast_of_output.pop(id(weight), None) for weight in weights)
        pass_ = "recompute" if forward.recomputed else "fprop"
        return self.open(call, forward, pass_, tuple(cast for cast in casts if cast is not None))

    def unmatched(self, call: Call, layer: Layer, pass_: str, where: Callers) -> After:
        """A GEMM outside the forward pass that has no forward GEMM."""
        m, k, n = call.m, call.k, call.n
        tokens, k, n = {"dgrad": (m, n, k), "wgrad": (k, m, n)}.get(pass_, (m, k, n))
        return self.open(call, Forward(layer, tokens, k, n, self.scopes[-1], where.source), pass_)

    def open(
        self, call: Call, forward: Forward, pass_: str, weight_casts: tuple[int, ...] = ()
    ) -> After:
        captured = is_capturing()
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
        return self._enclose(label("gemm", site, weight_casts))

    def cast(self, *, may_be_skipped: bool = False) -> After | None:
        """Enclose a quantization, and remember its outputs for the GEMM that takes them."""
        if self.thread.in_range:
            return None
        number = next(self._cast_numbers)
        close = self._enclose(label("cast", number))

        def after(result: Any) -> None:
            close(result)
            for output in result if isinstance(result, list | tuple) else [result]:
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

    def end_step(self) -> None:
        self._cast_of_output.clear()
        self.layers.forget_addresses()

    def _enclose(self, text: str) -> After:
        close = self._open_range(text)
        self.thread.in_range = True

        def after(_result: Any) -> None:
            self.thread.in_range = False
            close()

        return after


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
