"""Lets Transformer Engine's and torchao's Python code for Blackwell run on Hopper. For tests only.

    NVTE_PLUGIN=blackwell PYTHONPATH=tests COMMAND

Transformer Engine loads this as a plugin, before anything has copied or hooked a function of its
extension. A job without it calls `load_plugins` itself, before it imports torchao. The native
calls that need Blackwell are replaced by reference arithmetic on the libraries' real storages.

`STAND_IN_FAULT=wgrad` leaves the Hadamard transform out of one of Wgrad's two operands.
"""

from functools import partial
from importlib import import_module

from fp4audit.probe.imports import when_imported

_TE, _AO = "transformer_engine.pytorch", "torchao.prototype"
# The module to wait for, the file here, and its function of that module.
_SUBSTITUTES = (
    ("transformer_engine_torch", "te_casts", "install"),
    ("transformer_engine_torch", "te_gemms", "install"),
    (f"{_TE}.quantization", "gates", "open_recipes"),
    (f"{_TE}.module.base", "gates", "claim_blackwell"),
    ("transformer_engine_torch", "userbuffers", "install_gemm"),
    (f"{_TE}.module.base", "userbuffers", "install_communicators"),
    (f"{_TE}.module.grouped_linear", "gates", "open_grouped_tensors"),
    (f"{_TE}.ops.basic.grouped_linear", "gates", "open_grouped_tensors"),
    (f"{_TE}.ops.fused.grouped_mlp", "cudnn", "install"),
    ("torchao", "torchao_calls", "install_gemms"),
    (f"{_AO}.mx_formats.kernels", "torchao_calls", "install_mxfp8_casts"),
    (f"{_AO}.moe_training.nvfp4_training.nvfp4_linear", "torchao_calls", "install_nvfp4_casts"),
)


def load_plugins():
    def install(file, function, module):
        getattr(import_module(f".{file}", __package__), function)(module)

    for name, file, function in _SUBSTITUTES:
        when_imported(name, partial(install, file, function))
