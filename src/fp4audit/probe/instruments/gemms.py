"""Gives each GEMM a range in the trace, and each call site a record."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..events import LOW_PRECISIONS, Calls, Scope, Site
from ..instrument import Instrument, Step, Window
from ..labels import label
from ..layers.callers import Callers, callers
from ..layers.owners import Layer, Layers
from ..layers.tape import Forward, Tape, in_custom_function
from ..patching import After
from ..profilers import Profiler
from ..record import Record
from .casts import Casts
from .tally import Tally

_MOST_OFFSETS = 8  # of one site


class Call(NamedTuple):
    """What a library was given. M, K and N are those of the product itself."""

    backend: str  # te, torch, triton or emulated
    m: int
    k: int
    n: int
    precision: str
    operands: str  # "e5m2 x e4m3"
    scaling: str | None = None
    groups: int = 1
    on_gpu: bool = True
    overlapped: bool = False
    lacks: str | None = None  # the parts of the NVFP4 recipe that its quantizers leave out
    output_type: str | None = None

    @property
    def is_low(self) -> bool:
        return self.precision in LOW_PRECISIONS


class Placed(NamedTuple):
    """A GEMM with its layer and pass."""

    call: Call
    forward: Forward
    pass_: str


class Gemms(Instrument):
    def __init__(self, record: Record, profiler: Profiler, layers: Layers, casts: Casts) -> None:
        super().__init__(record)
        self.layers = layers
        self.tape = Tape()
        self.spans_steps = False  # as the tape of the last window found
        self.scopes = [Scope()]
        self.thread = casts.thread
        self.placed: list[Placed] = []  # each call site of this window
        self.traced: list[Placed] = []  # and of the last one that was traced
        # The latest site of each layer, pass and precision, in any window.
        self.kinds: dict[tuple[Layer, str, str], Placed] = {}
        self._step, self._is_traced, self._warmup = 1, False, 0
        self._casts, self._profiler = casts, profiler
        self._ids = itertools.count()
        self._sites: dict[tuple[Placed, bool], Site] = {}
        self._offsets: dict[tuple[tuple[Placed, bool], int, bool], deque[Any]] = {}
        self._sources: dict[tuple[Layer, Scope, bool, bool, bool], str | None] = {}
        self.calls: Tally[int] = Tally(self.hooks)
        self._backward_passes: Counter[int] = Counter()  # by step

    def attach(self, window: Window, step: Step) -> None:
        self._step, self._is_traced, self.placed = step.number, window.is_traced, []
        self._warmup, self.tape = window.warmup, Tape(begins_late=step.number > 1)
        if window.is_traced:
            self.traced = self.placed

    def forward(
        self, call: Call, layer: Layer, where: Callers, weights: Sequence[Any] = ()
    ) -> After:
        owner, scope, source = layer.owner(), self.scopes[-1], where.source
        recomputed = torch._C._current_autograd_node() is not None
        evaluating = owner is not None and not owner.training
        no_grad = not (torch.is_grad_enabled() or in_custom_function())
        if where.is_partial:
            # Reading the whole stack is the dearest part of a hook, and finds the same line again.
            if (key := (layer, scope, recomputed, evaluating, no_grad)) not in self._sources:
                whole = callers()
                self._sources[key] = whole.source
                self.layers.add_root(whole.root)
            source = self._sources[key]
        forward = Forward(
            layer, call.m, call.k, call.n, scope, source, recomputed, evaluating, no_grad
        )
        self.tape.add(forward, owner)
        layer.compiled = where.compiled
        casts = self._casts.claim(weights)
        return self.open(call, forward, "recompute" if recomputed else "fprop", casts)

    def unmatched(self, call: Call, layer: Layer, pass_: str, where: Callers) -> After | None:
        """Open a backward GEMM that has no forward one, unless that ran before the window."""
        if (node := torch._C._current_autograd_node()) is not None and self.tape.is_older(node):
            return None
        m, k, n = call.m, call.k, call.n
        tokens, k, n = {"dgrad": (m, n, k), "wgrad": (k, m, n)}.get(pass_, (m, k, n))
        return self.open(call, Forward(layer, tokens, k, n, self.scopes[-1], where.source), pass_)

    def open(
        self, call: Call, forward: Forward, pass_: str, weight_casts: Sequence[int] = ()
    ) -> After:
        captured = call.on_gpu and torch.cuda.is_current_stream_capturing()
        self.thread.latest = placed = Placed(call, forward, pass_)
        if (site := self._sites.get((placed, captured))) is None:
            self.placed.append(placed)
            self.kinds[forward.layer, pass_, call.precision] = placed
            m, k, n = forward.shape_of(pass_)
            site = self._sites[placed, captured] = Site(
                **call._replace(m=m, k=k, n=n)._asdict(),
                id=next(self._ids),
                layer=forward.layer.id,
                pass_=pass_,
                scope=forward.scope,
                source=forward.source,
                recomputed=forward.recomputed,
                evaluating=forward.evaluating,
                captured=captured,
                no_grad=forward.no_grad,
                step=self._step,
                untraced=not self._is_traced,
            )
            self.record.write(site)
        self.calls.add(site.id, captured)
        if self._is_traced:
            self._profiler.push(label("gemm", site.id, weight_casts))
        self.thread.in_range = True
        return self._leave

    def keep_offsets(self, offsets: Any, rows: int, *, are_sizes: bool = False) -> None:
        """The GEMM just opened has a buffer of `rows` tokens, which is filled to the last of these.

        They lie on the GPU, so they are read only at a flush. A graph's are of its latest replay.
        """
        if self._is_traced:
            placed = self.thread.latest
            key = placed, placed.call.on_gpu and torch.cuda.is_current_stream_capturing()
            kept = self._offsets.setdefault((key, rows, are_sizes), deque(maxlen=_MOST_OFFSETS))
            kept.append(offsets)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """For the probe's own matmuls and casts."""
        was_in_range, self.thread.in_range = self.thread.in_range, True
        try:
            yield
        finally:
            self.thread.in_range = was_in_range

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        self._backward_passes[self._step] += torch._C._current_autograd_node() is None

    def end_step(self, step: Step) -> None:
        self._step = step.number + 1
        self.calls.end_step(step.number)
        self.tape.end_step()
        self.layers.forget_addresses()
        # Setting up may call a layer from other lines than training does.
        if step.count < self._warmup:
            self._sources.clear()

    def flush(self) -> None:
        for step, sites in self.calls.take():
            self.record.write(Calls(step, dict(Counter(sites)), self._backward_passes.pop(step, 0)))
        # After a CUDA error, which is the job's to report, every call fails.
        with suppress(RuntimeError):
            for (key, rows, are_sizes), kept in self._offsets.items():
                counts = [sum(each.tolist()[0 if are_sizes else -1 :]) for each in kept]
                self.record.write(_without_spare_rows(self._sites[key], rows, counts))

    def detach(self) -> None:
        self.spans_steps, self.tape = self.tape.spans_steps, Tape()
        self._sites.clear()
        self._offsets.clear()
        # A window may be cut in the middle of a step.
        self.calls.running.clear()
        self._backward_passes.clear()

    def _leave(self, _result: Any) -> None:
        self.thread.in_range = False
        if self._is_traced:
            self._profiler.pop()


def _without_spare_rows(site: Site, rows: int, counts: list[int]) -> Site:
    """The site with the mean of its calls' tokens. It takes the place of the one recorded."""
    # Those of a graph that has yet to run hold anything.
    counts = [count for count in counts if 0 < count <= rows] or [rows]
    # A product of no known layer may have its tokens anywhere.
    sizes = ("k", "m", "n") if site.pass_ == "wgrad" else ("m", "k", "n")
    found = [size for size in sizes if getattr(site, size) == rows][:1]
    changes: dict[str, Any] = dict.fromkeys(found, sum(counts) // len(counts))
    return replace(site, **changes)
