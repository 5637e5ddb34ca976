"""Apex's Wgrad that adds into `main_grad`, which Megatron uses for its output head."""

import functools
from typing import Any

import torch

from ..core import Probe
from ..instruments.gemms import Call
from ..layers.callers import callers
from ..layers.owners import LINEAR, Layer
from ..layers.weights import weights_of
from ..patching import After
from .formats import combine, format_of_dtype


def attach(probe: Probe, extension: Any) -> None:
    for name in ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"):
        probe.gemms.hooks.observe(extension, name, functools.partial(_wgrad, probe))


def _wgrad(probe: Probe, inputs: Any, gradient: Any, total: Any) -> After | None:
    k, n = inputs.shape[-1], gradient.shape[-1]
    formats = combine(format_of_dtype(inputs.dtype), format_of_dtype(gradient.dtype))
    call = Call("torch", k, inputs.numel() // k, n, *formats, on_gpu=inputs.is_cuda)
    if not probe.wants(call, inputs.device.index):
        return None
    gemms, node = probe.gemms, torch._C._current_autograd_node()
    # A deferred one runs after the backward pass.
    deferred = (each for each in gemms.tape.backwards() if _may_own(each.layer, total))
    forwards = deferred if node is None else gemms.tape.of_node(node)
    if forward := next((each for each in forwards if (each.k, each.n) == (k, n)), None):
        return gemms.open(call, forward._replace(tokens=call.k), "wgrad")
    layer = probe.layers.get(LINEAR, None, "apex.wgrad", k, n)
    return gemms.unmatched(call, layer, "wgrad", callers())


def _may_own(layer: Layer, total: Any) -> bool:
    """Whether this is a layer's `main_grad`. A tied head has no weight of its own to tell by."""
    weights = [] if layer.owner() is None else weights_of(layer)
    own = [weight.main_grad for weight in weights if getattr(weight, "main_grad", None) is not None]
    return not own or any(each.data_ptr() == total.data_ptr() for each in own)
