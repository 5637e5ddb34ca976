"""Plain PyTorch GEMMs, seen in the dispatcher.

BackendSelect is the last key before a device's kernel and does nothing for these operators. A
function registered there sees every GEMM on every thread, compiled code's included, after
autograd, autocast and tensor subclasses have had their say. A dispatch mode would see as much,
but it changes how operators decompose and turns torch.compile off.
"""

import functools
import math
from typing import Any

import torch

from ..core import Probe
from ..hooks import After, hide_from_dynamo
from ..instruments.gemms import Call
from ..layers.callers import Callers, callers
from ..layers.owners import LINEAR, OPTIMIZER, PRODUCT
from ..layers.tape import Forward
from .formats import combine, format_of_dtype, scaled_mm_format

# The position of the left operand; the right one follows it.
_OPERATORS = dict.fromkeys(("mm", "bmm", "_int_mm", "_grouped_mm"), 0)
_OPERATORS |= {f"_scaled{form}_mm{v2}": 0 for form in ("", "_grouped") for v2 in ("", "_v2")}
_OPERATORS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "_addmm_activation"), 1)


def attach(probe: Probe, _torch: Any) -> None:
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def redispatch_to(overload: Any) -> Any:
        def redispatch(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            return overload.redispatch(keys & below, *args, **kwargs)

        return redispatch

    for name, position in _OPERATORS.items():
        operator = getattr(torch.ops.aten, name, None)
        for overload_name in operator.overloads() if operator else []:
            overload = getattr(operator, overload_name)
            kernel = redispatch_to(overload)
            hide_from_dynamo(kernel)
            observed = probe.hooks.wrap(kernel, functools.partial(_observe, probe, name, position))
            library.impl(overload, observed, "BackendSelect", with_keyset=True)
    probe.schedule.when_tracing_ends.append(library._destroy)


def _observe(
    probe: Probe, name: str, position: int, _keys: Any, /, *args: Any, **_kwargs: Any
) -> After | None:
    a, b = args[position], args[position + 1]
    gemms = probe.gemms
    is_real = type(a) in (torch.Tensor, torch.nn.Parameter) and not a.is_meta
    if not is_real or gemms.thread.in_range or not (a.numel() and b.numel() and probe.is_tracing()):
        return None
    where = callers()
    if where.in_te_layer:
        # TE's layers run their GEMMs themselves. This is a quantizer's Hadamard transform.
        return probe.casts.open()
    call = _describe(name, a, b, args[position + 2 :])
    node = torch._C._current_autograd_node()
    # A backward node that runs modules, or user code with gradients on, recomputes a checkpoint.
    is_recompute = where.module is not None or (where.source and torch.is_grad_enabled())
    if node is not None and not is_recompute:
        return _backward(probe, call, a, node, where)
    return _forward(probe, call, a, b, where)


def _describe(name: str, a: Any, b: Any, rest: tuple[Any, ...]) -> Call:
    if "scaled" in name:
        scale_of_b = rest[3] if name.endswith("v2") else rest[1]
        formats = [scaled_mm_format(a, rest[0]), scaled_mm_format(b, scale_of_b)]
    else:
        formats = [format_of_dtype(a.dtype), format_of_dtype(b.dtype)]
    m, k, n = a.shape[-2], a.shape[-1] * formats[0].values_per_element, b.shape[-1]
    groups = max(math.prod(a.shape[:-2]), math.prod(b.shape[:-2]))
    if a.dim() > 2:
        m *= groups
    precision, operands, scaling = combine(*formats)
    return Call("torch", m, k, n, precision, operands, scaling, groups, a.is_cuda)


def _forward(probe: Probe, call: Call, a: Any, b: Any, where: Callers) -> After:
    gemms, layers = probe.gemms, probe.layers
    if isinstance(a, torch.nn.Parameter) or isinstance(a._base, torch.nn.Parameter):
        # weight @ x is the transpose of the usual product.
        swapped = call._replace(m=call.n, n=call.m)
        if layer := layers.with_parameter(where, a, swapped.k, swapped.n):
            return gemms.forward(swapped, layer, where)
    in_optimizer = probe.optimizer_depth and where.module is None
    if in_optimizer and not torch.is_grad_enabled():
        layer = layers.get(OPTIMIZER, None, "optimizer", call.k, call.n)
        return gemms.unmatched(call, layer, "unknown", where)
    layer = layers.with_weight(where, b, call.k, call.n)
    if layer is None:
        layer = layers.get(PRODUCT, where.module, "matmul", call.k, call.n)
    return gemms.forward(call, layer, where, [b])


def _backward(probe: Probe, call: Call, a: Any, node: Any, where: Callers) -> After:
    gemms = probe.gemms
    # Where tokens and outputs are as many, only the layout tells: Wgrad transposes its left side.
    passes = ("wgrad", "dgrad") if a.stride(-2) == 1 < a.stride(-1) else ("dgrad", "wgrad")
    forwards = gemms.tape.of_node(node)
    candidates = [(f, pass_) for f in forwards for pass_ in passes if _is_pass_of(call, f, pass_)]
    if not candidates and len(forwards) == 1:
        candidates = [(forwards[0], pass_) for pass_ in passes]
    if match := gemms.tape.claim(candidates):
        return gemms.open(call, *match)
    kind = LINEAR if call.groups == 1 else PRODUCT
    layer = probe.layers.get(kind, None, node.name(), call.k, call.n)
    return gemms.unmatched(call, layer, "unknown", where)


def _is_pass_of(call: Call, forward: Forward, pass_: str) -> bool:
    m, k, n = forward.shape_of(pass_)
    if call.groups > 1:
        # Tokens are counted over all groups, which the two sides of a Wgrad split differently.
        same_work = call.m * call.k * call.n == m * k * n
        return same_work and call.k * (call.groups if pass_ == "wgrad" else 1) == k
    return call.k == k and {call.m, call.n} == {m, n}
