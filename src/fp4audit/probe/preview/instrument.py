"""Follows each linear layer from its forward GEMM to its first backward one, for one step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .. import events
from ..boundaries import is_capturing
from ..instrument import Instrument, Step, Window
from ..instruments.gemms import Call, Placed
from ..layers.callers import callers
from ..layers.naming import Placement
from ..layers.owners import Layer
from ..layers.tape import Forward
from ..layers.weights import converted_to
from ..operands.aten import Products, is_plain
from ..operands.functions import Edges, Gradients, is_cast, is_linear, unwrapped
from ..operands.tap import Tap
from ..operands.te import TeGemm
from ..patching import FAILED, After
from ..record import Record
from . import damage
from .kept_calls import KeptCall
from .of_te import TeOperands

# For each layer. Of its other tokens only the size of the gradient is taken.
_MOST_TOKENS = 4096
# Megatron's loss scale starts at 2**32, and halves with each step that overflows.
_MOST_RESTARTS = 40


@dataclass
class _Followed:
    result: events.Preview
    waiting: dict[int, tuple[Forward, KeptCall]] = field(default_factory=dict)  # by Forward's id


class Preview(Instrument):
    needs_whole_tensors = True

    def __init__(
        self,
        record: Record,
        tap: Tap,
        recipe: str,
        runs_on_samples: Callable[[], bool],
        restart: Callable[[], None],
    ) -> None:
        super().__init__(record)
        self._tap, self._recipe = tap, recipe
        self._runs_on_samples, self._restart = runs_on_samples, restart
        # Where an operand exists only in FP8, it stands in: NVFP4's rounding dwarfs its own.
        self._accepts_fp8 = recipe == "nvfp4"
        self._te = TeOperands(tap.originals, self._accepts_fp8)
        self._layers: dict[Layer, _Followed] = {}
        self._latest: _Followed | None = None  # the layer that is being worked on
        self._at_edges: dict[int, tuple[_Followed, Forward]] = {}  # by the running module's id
        self._roots: dict[int, Any] = {}  # so that a model that has gone by the end has its names
        self._paths: dict[int, tuple[str, Placement]] = {}
        self._is_void = False  # all so far is to be dropped, if the job goes on
        self._is_delayed = False
        self._optimizer: Any = None

    def attach(self, window: Window, step: Step) -> None:
        self._tap.connect(self, None)

    def before_gemm(self, gemm: Placed, operands: Any) -> After | None:
        return None if gemm.forward.no_grad else partial(self._after_gemm, gemm, operands)

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        if (found := self._at_edges.pop(id(module), None)) is None or y.grad_fn is None:
            return
        followed, forward = found
        self._latest, followed.result.unseen = followed, "operands"
        edges, weight = Edges(module, x, y), module.weight
        if self._usable(weight) is None or (inputs := self._usable(x)) is None:
            return
        followed.result.unseen = None
        self._keep(followed, forward, [(inputs, lambda: unwrapped(weight).T)], is_at_edges=True)

        def backward(gradients: Gradients) -> None:
            gradient = self._usable(gradients.output)
            if id(forward) in followed.waiting:
                self._backward(followed, forward, [] if gradient is None else [(gradient, None)])

        edges.on_backward(self._tap, backward)

    def on_error(self, error: Exception) -> None:
        if not isinstance(error, torch.cuda.OutOfMemoryError):
            raise error
        if self._latest:
            self._latest.result.unseen = "memory"

    def describe(self, layer: events.Layer, placement: Placement) -> None:
        """Note a layer's path, before a framework renumbers it."""
        self._paths[layer.id] = placement.path, placement

    def before_update(self, step: Step, optimizer: Any) -> None:
        self._optimizer = optimizer

    def end_step(self, step: Step) -> None:
        # Not by this rank's own gradients: all ranks must take the same number of steps.
        is_early = self._is_delayed and step.number < events.DELAYED_SCALING_STEPS
        is_useless = is_early or not self._layers or _has_skipped(self._optimizer)
        if is_useless and step.number <= _MOST_RESTARTS:
            self._is_void = True
            self.record.announce("stepping")  # so that its own end is not taken for a kill
            self._restart()

    def flush(self) -> None:
        for layer, followed in self._layers.items():
            path, placement = self._paths.get(layer.id, ("", None))
            if placement and placement.path != path:
                followed.result.path_in_stage = path
            self.record.write(followed.result)

    def _after_gemm(self, gemm: Placed, operands: Any, result: Any) -> None:
        call, forward, pass_ = gemm
        if result is FAILED:
            return
        if pass_ not in ("fprop", "recompute"):
            self._latest = known = self._layers.get(forward.layer)
            waiting = known.waiting.get(id(forward)) if known else None
            if known and waiting and not waiting[1].is_at_edges:
                self._tap.quietly(lambda: self._backward(known, forward, self._of(operands)))
        elif is_capturing() or not self._runs_on_samples():
            if pass_ == "fprop" and self._is_void:
                self._layers.clear()
                self._is_void = False
            self._is_delayed |= call.scaling == "delayed"
            fresh = _Followed(events.Preview(forward.layer.id))
            self._latest = followed = self._layers.setdefault(forward.layer, fresh)
            if pass_ == "fprop":
                followed.result.tokens += forward.tokens
            if is_capturing():
                followed.result.unseen = "graph"
            self._tap.quietly(self._forward, followed, call, forward, operands)

    def _of(self, operands: Any) -> Products:
        if isinstance(operands, TeGemm):
            return self._te.products(operands)
        return operands.products() if operands else []

    def _usable(self, tensor: Any) -> Any:
        """A tensor at a layer's edge as a matrix in high precision, if it can be had so."""
        if (is_cast(tensor) and not self._accepts_fp8) or not is_plain(plain := unwrapped(tensor)):
            return None
        return plain.reshape(-1, plain.shape[-1])

    def _forward(self, followed: _Followed, call: Call, forward: Forward, operands: Any) -> None:
        result, where, owner = followed.result, callers(), forward.layer.owner()
        self._roots[id(where.root)] = where.root
        if where.compiled or call.overlapped:
            result.unseen = "compiled" if where.compiled else "overlap"
            return
        # A layer that emulates its format multiplies plain tensors, which it has already rounded.
        is_converted = where.module is not None and converted_to(where.module)
        if products := [] if is_converted else self._of(operands):
            if call.backend == "torch" and list(map(_is_parameter, products[0])) == [True, False]:
                products = [(b.T, a.T) for a, b in products]
            self._keep(followed, forward, products, is_at_edges=False)
        elif call.backend != "te" and is_linear(owner) and not forward.layer.suffix:
            self._at_edges[id(owner)] = followed, forward
        else:
            result.unseen = "operands"

    def _keep(
        self, followed: _Followed, forward: Forward, products: Products, *, is_at_edges: bool
    ) -> None:
        result, fprop = followed.result, KeptCall(products, is_at_edges)
        # Whether a checkpoint's backward pass will belong to its first run is not known yet.
        alike = (p for f, p in followed.waiting.values() if f.recomputed == forward.recomputed)
        kept = [each for each in alike if each.kept_tokens]
        tokens = result.seen_tokens + sum(each.kept_tokens for each in kept)
        if tokens >= _MOST_TOKENS and not (result.gradient or result.seen_tokens):
            kept[0].release()  # it may have been a trial that no backward pass follows
            tokens = 0
        if tokens < _MOST_TOKENS:
            fprop.keep(products, _MOST_TOKENS)
        followed.waiting[id(forward)] = forward, fprop

    def _backward(self, followed: _Followed, forward: Forward, products: Products) -> None:
        result, (_, fprop) = followed.result, followed.waiting[id(forward)]
        if (gradients := fprop.gradients(products)) is None:
            result.unseen = result.unseen or "operands"
            return
        del followed.waiting[id(forward)]
        size = sum(map(damage.squared_norm, gradients))
        if not math.isfinite(size):
            self._is_void, result.unseen = True, "non-finite"
            return
        result.gradient += size
        result.loss_unit += sum(damage.loss_unit(each) for each in gradients if len(each))
        for tensors in fprop.calls(gradients):
            self._add(result, *tensors)

    def _add(self, result: events.Preview, x: Any, w: Any, g: Any) -> None:
        found = damage.measure(self._recipe, x, w, g)
        if not math.isfinite(found.impact):
            result.unseen = "non-finite"
            return
        if not result.seen_tokens:
            result.looks_fresh, result.is_of_labels = damage.looks_fresh(w), damage.is_of_labels(g)
        result.seen_tokens += len(x)
        result.impact += found.impact
        result.seen_gradient += found.gradient
        for pass_, (error, exact) in found.errors.items():
            before = result.errors.get(pass_, [0, 0])
            result.errors[pass_] = [before[0] + error, before[1] + exact]


def _is_parameter(matrix: Any) -> bool:
    return isinstance(matrix if matrix._base is None else matrix._base, torch.nn.Parameter)


def _has_skipped(optimizer: Any) -> bool:
    """Whether the loss scale overflowed. A fused optimizer, or Megatron's, is stepped even so."""
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    return any(bool(getattr(part, "found_inf", False)) for part in parts)
