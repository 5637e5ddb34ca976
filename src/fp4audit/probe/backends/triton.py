"""Triton kernels that multiply matrices. Their names are their authors'; their code tells."""

import functools
import re
import threading
from typing import Any

import torch

from ..core import Probe
from ..events import Instructions
from ..instruments.gemms import Call
from ..layers.callers import callers
from ..operands.aten import TorchGemm, is_plain
from ..operands.tap import no_operands
from ..patching import After
from .formats import combine, format_of_dtype
from .placing import Operands, place

_MMA = re.compile(r"\b(?:wgmma\.mma_async|mma\.s(?:ync|p)|tcgen05\.mma)[\w.:]+")
# The first that matches an instruction gives its precision.
_TYPES = {
    r"mxf4nvf4.*(4X|block16)": "nvfp4",
    r"mxf4": "mxfp4",
    r"mxf8f6f4": "mxfp8",
    r"e4m3|e5m2|f8f6f4": "fp8",
    r"[.:][siu]8\b": "int8",
    r"tf32": "tf32",
    r"bf16": "bf16",
    r"f16": "fp16",
}


class _Thread(threading.local):
    leave: After | None = None
    is_launching = False


_thread = _Thread()
_precisions: dict[str, str | None] = {}


def attach(probe: Probe, triton: Any) -> None:
    def launched(_result: Any) -> None:
        leave, _thread.leave, _thread.is_launching = _thread.leave, None, False
        if leave is not None:
            leave(None)

    def launching(*_: Any, **__: Any) -> After:
        _thread.is_launching = True
        return launched

    probe.gemms.hooks.observe(triton.runtime.jit.JITFunction, "run", launching)
    # The last call before a launch, and the first that knows the compiled kernel.
    observe = functools.partial(_observe, probe)
    probe.gemms.hooks.observe(
        triton.compiler.CompiledKernel, "launch_metadata", observe, optional=True
    )


def precision_of(ptx: str, source: str) -> str | None:
    """The precision of a kernel's matrix products, if it has any. `source` is Triton's own IR."""
    found = {
        next((name for pattern, name in _TYPES.items() if re.search(pattern, mma)), "unknown")
        for mma in set(_MMA.findall(ptx))
    }
    # Blackwell has one instruction for both kinds of 16 bits.
    if found == {"fp16"} and "kind::f16" in ptx and re.search(r"(dot|mma).*bf16", source):
        return "bf16"
    if not found and "tt.dot" in source:  # it is worked out without the tensor cores
        return "fp32"
    return "mixed" if len(found) > 1 else next(iter(found), None)


def _observe(probe: Probe, kernel: Any, _grid: Any, _stream: Any, *arguments: Any) -> None:
    if kernel.hash not in _precisions:
        ptx, source = kernel.asm.get("ptx", ""), kernel.asm.get("ttgir", "")
        _precisions[kernel.hash] = found = precision_of(ptx, source)
        # Triton can be told to keep only the binary, which shows nothing.
        if found or (ptx and source):
            probe.record.write(Instructions(kernel.name, found))
    if _thread.is_launching and (precision := _precisions[kernel.hash]):
        _thread.leave = _open(probe, precision, arguments)


def _open(probe: Probe, precision: str, arguments: tuple[Any, ...]) -> After | None:
    """Place a GEMM. Its three largest tensors are its operands and result, by custom in order."""
    # A tensor descriptor keeps its tensor as `base`.
    given: list[Any] = [getattr(argument, "base", argument) for argument in arguments]
    tensors = [x for x in given if isinstance(x, torch.Tensor) and x.dim() > 1 and x.numel()]
    largest = sorted(range(len(tensors)), key=lambda at: -tensors[at].numel())[:3]
    if len(largest) < 3:
        return None
    a, b, out = (tensors[at] for at in sorted(largest))
    n = out.shape[-1]
    m = out.numel() // n
    k = a.numel() // m
    if (a.numel(), b.numel()) != (m * k, k * n):
        return None
    k *= 2 if precision.endswith("fp4") else 1
    given_as, operands, _ = combine(format_of_dtype(a.dtype), format_of_dtype(b.dtype))
    operands = operands if given_as == precision else f"{precision} x {precision}"
    call = Call("triton", m, k, n, precision, operands, on_gpu=a.is_cuda)
    if not probe.wants(call):
        return None
    leave = place(probe, call, Operands(a, b), callers())
    # Plain operands could be taken for matrices, but their layout is the kernel's own.
    return probe.tap.around(leave, no_operands if is_plain(a) else TorchGemm, a, b, ())
