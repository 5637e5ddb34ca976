"""Judges TE's fused grouped MLP, whose GEMMs show no operands.

The first expert's tokens and weights make ordinary GEMMs, and the edges of the operation show their
results. How many tokens it has is known only on the device, so they are masked rather than cut out.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.te_storage import read_operand, storage_of
from ..hooks import Hooks
from ..layers.owners import Layer
from ..operands.tap import Tap
from ..operands.te import first_member
from ..patching import FAILED, After
from .comparison import Result, Side
from .decoding import first_rows
from .emulation import RECIPES
from .results import Pass, Results
from .sampled_call import SampledCall
from .samples import (
    GRADIENT,
    INPUT,
    WEIGHT,
    Slab,
    UnseenError,
    as_matrix,
    first_tokens,
    is_readable,
    masked,
    spread,
)

# What the casts before a GEMM inside the fused MLP may add to its error.
_UPSTREAM = {"nvfp4": 0.25}
_UPSTREAM_IN_8_BITS = 0.06
_ACTIVATIONS = ("ScaledSwiGLU", "ScaledSReLU")


@dataclass(eq=False)
class _Call:
    """One forward pass, and what its backward pass needs."""

    operations: tuple[Any, ...]  # two linear ones, with an activation between them
    kept: dict[str, Any] = field(default_factory=dict)


class Experts:
    def __init__(
        self, results: Results, tap: Tap, offer: Callable[[Pass, SampledCall], None]
    ) -> None:
        self._results, self._tap, self._offer = results, tap, offer
        self._layers: dict[int, Layer] = {}  # by their operation's id
        self._calls = WeakIdKeyDictionary()  # by their first operation's context
        self._sampled: WeakSet[_Call] = WeakSet()  # a graph's calls outlive the window
        self._delayed: dict[int, deque[tuple[Slab, Slab]]] = defaultdict(deque)

    def observe(self, hooks: Hooks, operation_class: type) -> None:
        hooks.observe(operation_class, "fuser_forward", self._forward_called)
        hooks.observe(operation_class, "fuser_backward", self._backward_called)

    def observe_delayed(self, hooks: Hooks, linear_class: type) -> None:
        late = partial(self._tap.pass_on, self._late)
        hooks.observe(linear_class, "backward_dw", late, optional=True)

    def attach(self, layers: set[Layer]) -> None:
        operations = (each for each in layers if hasattr(each.owner(), "fuser_forward"))
        self._layers = {id(layer.owner()): layer for layer in operations}

    def judges(self, layer: Layer) -> bool:
        return id(layer.owner()) in self._layers

    def detach(self) -> None:
        self._layers.clear()
        self._delayed.clear()
        for call in self._sampled:
            call.kept.clear()

    def _forward_called(self, operation: Any, contexts: Any, x: Any, **given: Any) -> After | None:
        # A context holds the job's tensors, which a postponed hook must not keep alive.
        call = _Call(tuple(operation.basic_ops))
        self._calls[contexts[0]] = call
        return self._tap.pass_on(self._forward, call, x, given["basic_op_extra_inputs"])

    def _backward_called(self, _operation: Any, contexts: Any, gradient: Any, **_: Any) -> Any:
        call = self._calls.pop(contexts[0], None)
        return call and self._tap.pass_on(self._backward, call, gradient)

    def _forward(self, call: _Call, x: Any, extra: Any) -> After | None:
        linear, kept = call.operations[::2], call.kept
        if not all(id(each) in self._layers for each in linear):
            return None

        def keep() -> None:
            if any(each.has_bias for each in linear):
                raise UnseenError("experts")
            if type(call.operations[1]).__name__ not in _ACTIVATIONS:
                raise UnseenError("experts")
            total, device = read_operand(x).rows, _parameter(linear[0]).device
            kept["rows"], kept["mask"] = first_tokens(extra[0][0], total, device)
            matrix = first_rows(x, len(kept["mask"]))
            kept["x_columns"] = matrix.T[self._columns(linear[0])]
            weight, channels = _weight(linear[0]), self._channels(call)
            kept["inner_rows"] = matrix[kept["rows"]] @ weight.T.to(matrix.dtype)
            kept["inner_columns"] = weight[channels].to(matrix.dtype) @ matrix.T
            kept["shares"] = extra[1][0].reshape(-1)[: len(matrix)].float().clone()
            self._tap.originals.note_scratch(kept.values())

        def judge(result: Any) -> None:
            inner = kept["inner_rows"].float()
            left = _activated(call, inner)[0] * kept["shares"][kept["rows"], None]
            self._offer_product(call, "fprop", left, _weight(linear[-1]), result[0])

        self._sampled.add(call)
        if not self._attempt(call, "fprop", keep):
            kept.clear()
            return None

        def after(result: Any) -> None:
            self._attempt(call, "fprop", partial(judge, result), result)

        return after

    def _backward(self, call: _Call, gradient: Any) -> After | None:
        linear, kept = call.operations[::2], call.kept
        if "rows" not in kept:
            self._results.miss(self._wants(call, "dgrad") + self._wants(call, "wgrad"), "experts")
            return None
        sides: dict[str, Any] = {}

        def slab(index: Any, values: Any) -> Slab:
            return Slab(index, masked(values, kept["mask"]).to(torch.bfloat16))

        def prepare() -> None:
            matrix = first_rows(gradient, len(kept["mask"]))
            rows = spread(matrix.shape[1], GRADIENT, 1, matrix.device)
            weight, shares = _weight(linear[1]).to(matrix.dtype), kept["shares"]
            outer = (matrix[kept["rows"]] @ weight).float() * shares[kept["rows"], None]
            sides["dgrad"] = _through(call, kept["inner_rows"].float(), outer)
            columns, inner = self._columns(linear[1]), kept["inner_columns"].T.float()
            outer = (matrix @ weight[:, columns]).float() * shares[:, None]
            first = _through(call, inner, outer, is_sampled=True)
            middle = _activated(call, inner, is_sampled=True)[0] * shares[:, None]
            inputs = slab(self._columns(linear[0]), kept["x_columns"])
            sides["wgrad"] = [
                (slab(self._channels(call), first.T), inputs),
                (slab(rows, matrix.T[rows]), slab(columns, middle.T)),
            ]
            sides["before"] = [_held(o, *p) for o, p in zip(linear, sides["wgrad"], strict=True)]

        def dgrad(result: Any) -> None:
            self._offer_product(call, "dgrad", sides["dgrad"], _weight(linear[0]).T, result[0])

        def wgrad(result: Any) -> None:
            returned = result[1][::2]
            for parts in zip(linear, sides["wgrad"], sides["before"], returned, strict=True):
                operation, (left, right), before, gradients = parts
                if operation.wgrad_store and operation.wgrad_store.delay_wgrad_compute():
                    self._tap.originals.note_scratch([left.values, right.values])
                    self._delayed[id(operation)].append((left, right))
                else:
                    self._offer_wgrad(operation, left, right, before, gradients[0])

        def after(result: Any) -> None:
            if "before" in sides:
                self._attempt(call, "dgrad", partial(dgrad, result), result)
                self._attempt(call, "wgrad", partial(wgrad, result), result)
            kept.clear()

        first = "dgrad" if self._wants(call, "dgrad") else "wgrad"
        if not self._attempt(call, first, prepare) and first == "dgrad":
            self._results.miss(self._wants(call, "wgrad"), "experts")
        return after

    def _late(self, operation: Any) -> After | None:
        """A delayed Wgrad."""
        if not (waiting := self._delayed.get(id(operation))):
            return None
        left, right = waiting.popleft()
        before = self._tap.quietly(_held, operation, left, right)

        def judge() -> None:
            returned = _parameter(operation).grad
            self._offer_wgrad(operation, left, right, before, returned)

        def after(result: Any) -> None:
            self._attempt(_Call((operation,)), "wgrad", judge, result)

        return after

    def _wants(self, call: _Call, pass_: str) -> list[Pass]:
        layers = (self._layers.get(id(each)) for each in call.operations[::2])
        return [(x, pass_) for x in layers if x and (x, pass_) in self._results.wanted]

    def _attempt(
        self, call: _Call, pass_: str, work: Callable[[], None], result: Any = None
    ) -> bool:
        if result is FAILED or not (keys := self._wants(call, pass_)):
            return False
        if not (is_done := self._results.attempt(keys[0], work)):
            self._results.miss(keys[1:], "experts")
        return is_done

    def _offer_product(self, call: _Call, pass_: str, left: Any, weight: Any, output: Any) -> None:
        """The result of a fused MLP stands for this pass of both of its layers."""
        keys, rows = self._wants(call, pass_), call.kept["rows"]
        precision = self._results.wanted[keys[0]].precision
        run = RECIPES[precision][pass_][1].block[0] or 1
        columns = spread(len(weight), WEIGHT, run, weight.device)
        slabs = Slab(rows, left * call.kept["mask"][0]), Slab(columns, weight[columns])
        result = Result(as_matrix(output)[rows[:, None], columns].float(), output.dtype)
        for key in keys:
            self._offer(key, _sampled(precision, pass_, slabs, result))
            self._results.see(key)

    def _offer_wgrad(
        self, operation: Any, left: Slab, right: Slab, before: Any, returned: Any
    ) -> None:
        if call := self._results.wanted.get(key := (self._layers[id(operation)], "wgrad")):
            weight = _parameter(operation)
            output = weight.main_grad if operation._accumulate_into_main_grad else returned
            result = Result(_cut(operation, output, left, right), output.dtype, before)
            self._offer(key, _sampled(call.precision, "wgrad", (left, right), result))
            self._results.see(key)

    def _columns(self, operation: Any) -> Any:
        return spread(operation.in_features, INPUT, 1, _parameter(operation).device)

    def _channels(self, call: _Call) -> Any:
        """The first layer's outputs that make up the sampled inputs of the second."""
        first, activation, second = call.operations
        columns = self._columns(second)
        if first.out_features == second.in_features:
            return columns
        run = activation.glu_interleave_size or second.in_features
        gates = columns // run * 2 * run + columns % run
        return torch.cat([gates, gates + run])


def _parameter(operation: Any) -> Any:
    return operation.weight if operation.single_grouped_weight else operation.weight0


def _weight(operation: Any) -> Any:
    """The first expert's."""
    weight = first_member(_parameter(operation))
    weight = weight.dequantize() if storage_of(weight) else weight
    if not is_readable(weight) or weight.shape != (operation.out_features, operation.in_features):
        raise UnseenError("hidden")
    return weight.detach()


def _cut(operation: Any, gradient: Any, left: Slab, right: Slab) -> Any:
    first = as_matrix(gradient).reshape(-1, operation.out_features, operation.in_features)[0]
    return first[left.index[:, None], right.index].float()


def _held(operation: Any, left: Slab, right: Slab) -> Any:
    """What the Wgrad is about to add to."""
    weight = _parameter(operation)
    adds = operation._accumulate_into_main_grad and weight.requires_grad
    if not adds or getattr(weight, "overwrite_main_grad", False):
        return 0.0
    return _cut(operation, weight.main_grad, left, right)


def _sampled(precision: str, pass_: str, slabs: tuple[Slab, Slab], result: Result) -> SampledCall:
    pairs = zip(slabs, RECIPES[precision][pass_], strict=True)
    left, right = (Side(slab, slab.values.abs().max().float(), scheme) for slab, scheme in pairs)
    upstream = _UPSTREAM.get(precision, _UPSTREAM_IN_8_BITS)
    return SampledCall(left, right, result, upstream=upstream)


def _activated(call: _Call, inner: Any, *, is_sampled: bool = False) -> tuple[Any, list[Any]]:
    """The activation of these rows, and its slope in each part of its input."""
    first, activation, second = call.operations
    if first.out_features == second.in_features:
        return inner.relu().square(), [2 * inner.relu()]
    run = None if is_sampled else activation.glu_interleave_size
    halves = inner.unflatten(1, (-1, 2, run or inner.shape[1] // 2)).unbind(2)
    gate, up = (half.flatten(1) for half in halves)
    sigmoid = gate.sigmoid()
    return gate * sigmoid * up, [up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid]


def _through(call: _Call, inner: Any, gradient: Any, *, is_sampled: bool = False) -> Any:
    """The gradient of the activation's input, from that of its output."""
    _, slopes = _activated(call, inner, is_sampled=is_sampled)
    run = None if is_sampled else getattr(call.operations[1], "glu_interleave_size", None)
    parts = [(gradient * slope).unflatten(1, (-1, run or gradient.shape[1])) for slope in slopes]
    return torch.stack(parts, 2).flatten(1)
