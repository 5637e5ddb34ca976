"""Constructed: hollow libraries, so that the real frameworks can be imported without them."""

import sys
import types
import typing
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import typing_extensions

if sys.version_info < (3, 12):  # all that Megatron needs of it
    typing.override, _warn = typing_extensions.override, warnings.warn
    warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: _warn(*args, **kwargs)


class _Anything(type):
    def __getattr__(cls, name):
        return _anything(name)


def _anything(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def decorate(_cls, *args, **_kwargs):
        return args[0] if args and callable(args[0]) else _anything(name)

    return _Anything(name, (), {"__new__": decorate})


class _Hollow:
    """Finds every module of these packages."""

    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _anything


def hollow(*packages):
    sys.meta_path.insert(0, _Hollow(packages))
    for name in packages:  # unseen by the probe, which would attach to them
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__path__=[], __spec__=ModuleSpec(name, None), __getattr__=_anything)


def is_missing(package):
    return package not in sys.modules and find_spec(package) is None


def complete(module, *names):
    """Adds the names that only a later release of this module has."""
    vars(module).update({name: _anything(name) for name in names if not hasattr(module, name)})


def for_bridge(*real_families):
    import megatron.core  # it does without Transformer Engine, if it finds none
    import megatron.training

    # Bridge imports every family of models that it has, and their libraries.
    models = Path(megatron.core.__file__).parents[1] / "bridge" / "models"
    needed = {
        "common",
        "conversion",
        "decorators",
        "gpt",
        "hf_pretrained",
        "hybrid",
        *real_families,
    }
    families = {path.parent.name for path in models.glob("*/__init__.py")} - needed
    hollow(*(f"megatron.bridge.models.{name}" for name in families), "megatron.bridge.diffusion")
    if is_missing("transformer_engine"):
        hollow("transformer_engine", "transformer_engine.pytorch")
    hollow(*filter(is_missing, ("datasets", "PIL")))
    if is_missing("modelopt"):
        hollow("modelopt")
        # Each step asks this, and None means that nothing is distilled.
        plugin = import_module("modelopt.torch.distill.plugins.megatron")
        plugin.get_tensor_shapes_adjust_fn_for_distillation = lambda *_, **__: None


def for_torchtitan():
    """It is made for nightly builds of torch and torchao."""
    hollow("datasets", "grain", "renderers", "PIL")
    from torch.distributed import pipelining
    from torchao.prototype.moe_training.nvfp4_training import nvfp4_linear
    from torchao.prototype.mx_formats import kernels

    complete(pipelining, "analyze_pipeline_activation_liveness", "PipelineStageInfo")
    complete(nvfp4_linear, "_resolve_use_cutedsl", "_rht_amax", "_rht_quantize_row_col")
    complete(nvfp4_linear, "_weight_quantize_2d")
    hollow("torchao.prototype.moe_training.nvfp4_training.nvfp4_grouped_mm")
    complete(kernels, "triton_to_mxfp8_32x32_swizzle_dim0_qdata_dim01_scale")


def for_validation():
    """What the frameworks' validation asks of the card and of Transformer Engine."""
    import torch
    from megatron.core import utils
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils

    card = types.SimpleNamespace(name="NVIDIA B200", major=10, minor=0)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (10, 0)
    torch.cuda.current_device = lambda: 0
    utils._te_version = utils.PkgVersion("2.21.0")
    for module in (rope_utils, moe_utils):
        absent = [name for name, found in vars(module).items() if found is None]
        vars(module).update({name: _anything(name) for name in absent if name.startswith("fused_")})
    hollow("transformer_engine.pytorch.optimizers")
    sys.modules["transformer_engine.pytorch.optimizers"].FusedAdam = (
        lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
    )
