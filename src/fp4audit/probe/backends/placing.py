"""Finds the layer and pass of a GEMM that comes with no word of either."""

from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import Probe
from ..instruments.gemms import Call
from ..layers.callers import Callers, given_to_function
from ..layers.owners import LINEAR, OPTIMIZER, PRODUCT, Layer
from ..layers.regions import padded
from ..layers.tape import Forward, in_custom_function
from ..layers.weights import is_frozen
from ..patching import After

_HIGH = ("bf16", "fp16", "fp32")


class Operands(NamedTuple):
    a: Any
    b: Any
    call_style: tuple[Any, ...] = ()  # types, layout and flags, which a repeated call has too
    is_telling: bool = False  # no Dgrad is called in the style of an Fprop


def place(probe: Probe, call: Call, operands: Operands, where: Callers) -> After | None:
    node = torch._C._current_autograd_node()
    # A backward node that runs modules, or user code with gradients on, recomputes a checkpoint.
    is_recompute = where.module is not None or (where.source and torch.is_grad_enabled())
    if node is not None and not is_recompute:
        return _backward(probe, call, operands, node, where)
    return _forward(probe, call, operands, where)


def _forward(probe: Probe, call: Call, operands: Operands, where: Callers) -> After | None:
    gemms, layers, (a, b, *_) = probe.gemms, probe.layers, operands
    layers.add_root(where.root)
    in_optimizer = probe.optimizer_depth and where.module is None
    if in_optimizer and not torch.is_grad_enabled():
        optimizer = layers.get(OPTIMIZER, None, "optimizer", call.k, call.n)
        return gemms.unmatched(call, optimizer, "unknown", where)
    if isinstance(a, torch.nn.Parameter) or isinstance(a._base, torch.nn.Parameter):
        # weight @ x is the transpose of the usual product.
        swapped = call._replace(m=call.n, n=call.m)
        if layer := layers.with_parameter(where, a, swapped.k, swapped.n):
            return gemms.forward(swapped, layer, where)
    if where.compiled and where.module is not None:
        k, n = layers.unpadded(where.module, call.k, call.n)
        call = call._replace(k=k, n=n)
    layer = layers.with_weight(where, b, call.k, call.n, call.precision not in _HIGH, call.m)
    layer = layer or _with_given_weight(probe, call, b, where)
    # A fused loss works out the head's gradients in its forward pass.
    earlier = None if where.compiled else gemms.tape.of_running_function()
    if earlier and earlier.layer.kind == LINEAR and earlier.k != earlier.n:
        for pass_ in ("dgrad",) if layer else ("wgrad", "dgrad"):
            if layer in (None, earlier.layer) and _is_pass_of(call, earlier, pass_):
                return gemms.open(call, earlier, pass_)
    if layer is None:
        layer = layers.get(PRODUCT, where.module, "matmul", call.k, call.n)
    layer.call_style, layer.address = operands.call_style, b.data_ptr()
    layer.storage = StorageWeakRef(b.untyped_storage()) if where.compiled else None
    layer.has_live_input = a.requires_grad
    return gemms.forward(call, layer, where, [b])


def _with_given_weight(probe: Probe, call: Call, b: Any, where: Callers) -> Layer | None:
    """In an autograd.Function a cast has no history, so match it to a weight that was given."""
    if where.compiled or b.dim() != 2 or b.stride(0) != 1 or not in_custom_function():
        return None
    given = (x for x in given_to_function() if isinstance(x, torch.nn.Parameter) and x.dim() == 2)
    weights = [x for x in given if x.shape[1] == call.k and x.shape[0] >= call.n]
    return probe.layers.with_copy_of(where, b, weights[0]) if len(weights) == 1 else None


def _backward(
    probe: Probe, call: Call, operands: Operands, node: Any, where: Callers
) -> After | None:
    gemms, a = probe.gemms, operands.a
    # Where tokens and outputs are as many, only the layout tells: Wgrad transposes its left side.
    passes = ("wgrad", "dgrad") if a.stride(-2) == 1 < a.stride(-1) else ("dgrad", "wgrad")
    forwards = gemms.tape.of_node(node)
    candidates = [(f, pass_) for f in forwards for pass_ in passes if _is_pass_of(call, f, pass_)]
    if where.compiled:
        pairs = ((f, pass_) for f in forwards for pass_ in passes)
        candidates = candidates or [pair for pair in pairs if _is_padded_pass_of(call, *pair)]
        candidates = _in_compiled_code(call, operands, forwards, candidates)
    # A fused loss works out its logits again.
    shape = (call.m, call.k, call.n)
    candidates = candidates or [(f, "recompute") for f in forwards if f.shape_of("fprop") == shape]
    if not candidates and len(forwards) == 1:
        candidates = [(forwards[0], pass_) for pass_ in passes]
    if match := gemms.tape.claim(candidates):
        return gemms.open(call, *match)
    kind = LINEAR if call.groups == 1 else PRODUCT
    layer = probe.layers.get(kind, None, node.name(), call.k, call.n)
    return gemms.unmatched(call, layer, "unknown", where)


def _in_compiled_code(
    call: Call, operands: Operands, forwards: list[Forward], gradients: list[tuple[Forward, str]]
) -> list[tuple[Forward, str]]:
    """The candidates, the likeliest first. One node holds a whole region, and its recomputation."""
    repeats = [
        (forward, "recompute")
        for forward in reversed(forwards)
        if forward.layer.call_style == operands.call_style
        and forward.shape_of("fprop") == (call.m, call.k, call.n)
    ]
    address, is_high = operands.b.data_ptr(), call.precision in _HIGH
    # A teacher has no Dgrad, and its region's first layer may have none. They get what is left.
    spare = {id(f) for f, _ in gradients if f.evaluating and is_frozen(f.layer)}
    if spare:
        spare.add(id(forwards[-1]))

    def unlikeness(candidate: tuple[Forward, str]) -> tuple[bool, ...]:
        layer, pass_ = candidate[0].layer, candidate[1]
        is_repeat = pass_ == "recompute"
        was_high = bool(layer.call_style) and layer.call_style[0].startswith(_HIGH)
        # A cast that was freed leaves its address to whatever comes next.
        is_freed = layer.storage is not None and layer.storage.expired()
        is_elsewhere = is_high and (is_freed or layer.address != address)
        lacks_pass = pass_ == "wgrad" and is_frozen(layer)
        is_unlike, is_left_out = is_repeat != operands.is_telling, is_high and layer.is_left_out
        is_spare = pass_ == "dgrad" and id(candidate[0]) in spare
        return was_high != is_high, is_unlike, is_left_out, is_elsewhere, lacks_pass, is_spare

    return sorted(repeats + gradients, key=unlikeness)


def _is_padded_pass_of(call: Call, forward: Forward, pass_: str) -> bool:
    m, k, n = map(padded, forward.shape_of(pass_))
    return padded(call.k) == k and {padded(call.m), padded(call.n)} == {m, n}


def _is_pass_of(call: Call, forward: Forward, pass_: str) -> bool:
    m, k, n = forward.shape_of(pass_)
    if call.groups > 1:
        # Tokens are counted over all groups, which the two sides of a Wgrad split differently.
        same_work = call.m * call.k * call.n == m * k * n
        return same_work and k in (call.k, call.k * (call.groups if pass_ == "wgrad" else 1))
    return call.k == k and {call.m, call.n} == {m, n}
