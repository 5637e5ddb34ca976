"""Plain PyTorch GEMMs, seen in the dispatcher."""

import functools
import math
from typing import Any

import torch

from ..core import Probe
from ..instruments.gemms import Call
from ..layers.callers import callers
from ..operands.aten import TorchGemm, offsets_in
from ..operands.programs import listeners
from ..patching import After
from .formats import combine, format_of_dtype, scaled_mm_format
from .placing import Operands, place

# The position of the left operand; the right one follows it.
_OPERATORS = dict.fromkeys(("mm", "bmm", "_int_mm", "_grouped_mm"), 0)
_OPERATORS |= {f"_scaled{form}_mm{v2}": 0 for form in ("", "_grouped") for v2 in ("", "_v2")}
_OPERATORS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "_addmm_activation"), 1)
_OPERATORS |= dict.fromkeys(("_scaled_addmm", "_scaled_addmm_"), 1)


def attach(probe: Probe, _torch: Any) -> None:
    for name, position in _OPERATORS.items():
        operator = getattr(torch.ops.aten, name, None)
        for overload in operator.overloads() if operator else []:
            before = functools.partial(_observe, probe, name, position)
            probe.gemms.hooks.observe_operator(getattr(operator, overload), before)


def _observe(
    probe: Probe, name: str, position: int, _keys: Any, /, *args: Any, **_kwargs: Any
) -> After | None:
    a, b = args[position], args[position + 1]
    is_real = type(a) in (torch.Tensor, torch.nn.Parameter) and not a.is_meta
    if not is_real:
        return None
    rest = args[position + 2 :]
    leave = None if probe.gemms.thread.in_range else _open(probe, name, a, b, rest)
    tell = listeners.on_gemm and listeners.on_gemm(TorchGemm(a, b, rest), "scaled" in name)
    if leave is None or tell is None:
        return leave or tell

    def leave_and_tell(result: Any) -> None:
        leave(result)
        tell(result)

    return leave_and_tell


def _open(probe: Probe, name: str, a: Any, b: Any, rest: tuple[Any, ...]) -> After | None:
    call = _describe(name, a, b, rest)
    if not probe.wants(call, a.device.index):
        return None
    where = callers()
    if where.in_te_layer:
        # TE's layers run their GEMMs themselves. This is a quantizer's Hadamard transform.
        return probe.casts.open()
    # Scaled GEMMs allow one layout only, but torchao asks for fast accumulation in Fprop alone.
    is_telling = "scaled" not in name or any(flag is True for flag in rest)
    style = (call.operands, b.stride(-2) == 1, is_telling)
    leave = place(probe, call, Operands(a, b, style, is_telling), where)
    if leave and "grouped" in name and (offsets := offsets_in(rest)) is not None:
        rows = call.n if a.dim() > 2 else call.m if b.dim() > 2 else call.k
        probe.gemms.keep_offsets(offsets, rows)
    return probe.tap.around(leave, TorchGemm, a, b, rest)


def _describe(name: str, a: Any, b: Any, rest: tuple[Any, ...]) -> Call:
    if "scaled" in name:
        scale_of_b = rest[3] if name.endswith("v2") or "addmm" in name else rest[1]
        formats = [scaled_mm_format(a, rest[0]), scaled_mm_format(b, scale_of_b)]
    else:
        formats = [format_of_dtype(a.dtype), format_of_dtype(b.dtype)]
    m, k, n = a.shape[-2], a.shape[-1] * formats[0].values_per_element, b.shape[-1]
    groups = max(math.prod(a.shape[:-2]), math.prod(b.shape[:-2]))
    if "grouped" in name and (offsets := offsets_in(rest)) is not None:
        groups = len(offsets)  # they share out the tokens, in whichever dimension those lie
    elif a.dim() > 2:
        m *= groups
    precision, operands, scaling = combine(*formats)
    output = format_of_dtype(next((x for x in rest if type(x) is torch.dtype), a.dtype)).element
    return Call(
        "torch", m, k, n, precision, operands, scaling, groups, a.is_cuda, output_type=output
    )
