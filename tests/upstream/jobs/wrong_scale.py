"""A fault for one layer of Transformer Engine: its Fprop is given twice its input's scale."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from unittest import mock

_GEMMS = {
    "linear": "general_gemm",
    "layernorm_linear": "general_gemm",
    "grouped_linear": "general_grouped_gemm",
}


def plant(layer):
    forward = layer.forward

    def faulty(*args, **kwargs):
        with ExitStack() as patches:
            for file, name in _GEMMS.items():
                module = import_module(f"transformer_engine.pytorch.module.{file}")
                gemm = partial(_misread, getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, gemm))
            return forward(*args, **kwargs)

    layer.forward = faulty


def _misread(gemm, weights, inputs, *args, **kwargs):
    """The right scale is put back afterwards, so that Wgrad stays healthy."""
    with ExitStack() as patches:
        for each in inputs if isinstance(inputs, list | tuple) else [inputs]:
            name, scale = _doubled(each)
            patches.callback(setattr, each, name, getattr(each, name))
            setattr(each, name, scale)
        return gemm(weights, inputs, *args, **kwargs)


def _doubled(storage):
    kind = type(storage).__name__
    if kind.startswith("NVFP4"):
        return "_amax_rowwise", storage._amax_rowwise * 2
    if kind.startswith("MXFP8"):  # its scales are exponents
        return "_rowwise_scale_inv", storage._rowwise_scale_inv + 1
    if kind.startswith("Float8Block"):
        return "_rowwise_scale_inv", storage._rowwise_scale_inv * 2
    return "_scale_inv", storage._scale_inv * 2
