"""torchao, as torchtitan uses it too: float8, MXFP8 and NVFP4 training."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook
from ..backends.recipes import NVFP4_OPTIONS
from ..events import Layer, Recipe
from ..layers.weights import converted_to, local, matrices, precision_of_class
from ..patching import After

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

# One operand of each pass. torchao makes sure that the other is cast alike.
_CASTS = {"fprop": "input", "dgrad": "grad_output", "wgrad": "input_for_grad_weight"}


def _attach_layers(probe: Probe, _torchao: Any) -> None:
    probe.descriptions.describers.append(functools.partial(_describe, probe))


def _attach_conversion(probe: Probe, module: Any) -> None:
    def converting(*_: Any, **__: Any) -> None:
        probe.request("fp8", "framework", "torchao's convert_to_float8_training")

    probe.descriptions.hooks.observe(module, "convert_to_float8_training", converting)


def _attach_quantize(probe: Probe, module: Any) -> None:
    def quantizing(_model: Any = None, config: Any = None, *_: Any, **__: Any) -> None:
        precision = precision_of_class(config)
        if precision and "Training" in type(config).__name__:
            probe.request(precision, "framework", f"torchao's {type(config).__name__}")

    probe.descriptions.hooks.observe(module, "quantize_", quantizing)


def _attach_casts(probe: Probe, module: Any) -> None:
    """Mark each cast. Uncompiled, it is a run of ordinary kernels whose names tell nothing."""

    def casting(*_: Any, **__: Any) -> After | None:
        return probe.casts.open() if probe.schedule.begin() else None

    probe.casts.hooks.observe(module, "hp_tensor_to_float8_dynamic", casting, optional=True)


def _describe(probe: Probe, layer: Layer, placement: Placement) -> None:
    module = placement.chain[-1]
    if (precision := converted_to(module)) is None:
        return
    config, preference = map(vars(module).get, ("config", "kernel_preference"))
    layer.converted = precision
    layer.emulated = bool(getattr(config, "emulate", False) or "EMULATED" in str(preference))
    if hasattr(config, "cast_config_input"):
        _describe_float8(probe, layer, config)
    elif hasattr(type(module), "rht_sign_vector"):
        # NVFP4Linear's kernels have all three parts built in, with no way to turn one off.
        probe.record.write(
            Recipe("NVFP4Linear", "nvfp4", None, dict.fromkeys(NVFP4_OPTIONS, False))
        )
    elif precision == "mxfp8":
        _describe_mxfp8(layer, module)


def _describe_mxfp8(layer: Layer, module: Any) -> None:
    """Read the settings of an MXFP8 layer, which are its own or its wrapped weight's."""
    configs = (getattr(local(weight), "config", None) for weight in matrices(module).values())
    settings = vars(next(filter(None, configs), module))
    layer.emulated = "EMULATED" in str(settings.get("kernel_preference"))
    if settings.get("wgrad_with_hp"):
        layer.declared, layer.declared_by = "bf16", "torchao's wgrad_with_hp"
        layer.declared_passes = "wgrad"


def _describe_float8(probe: Probe, layer: Layer, config: Any) -> None:
    casts = {pass_: getattr(config, f"cast_config_{cast}") for pass_, cast in _CASTS.items()}
    high = [pass_ for pass_, cast in casts.items() if cast.scaling_type.value == "disabled"]
    is_rowwise = casts["fprop"].scaling_granularity.value == "axiswise"
    name = "rowwise" if is_rowwise else "tensorwise"
    name += "_with_gw_hp" if high == ["wgrad"] else ""
    gathers = {"enable_fsdp_float8_all_gather": config.enable_fsdp_float8_all_gather}
    probe.record.write(Recipe(name, "fp8", "row-wise" if is_rowwise else "current", gathers))
    if high and "fprop" not in high:
        layer.declared, layer.declared_by = "bf16", f"torchao's recipe {name}"
        layer.declared_passes = " ".join(high)


ADAPTER = Adapter(
    ("torchao",),
    hooks=(
        Hook(["torchao"], _attach_layers),
        Hook(["torchao.float8.float8_linear"], _attach_casts),
        Hook(["torchao.float8.float8_linear_utils"], _attach_conversion),
        Hook(["torchao.quantization.quant_api"], _attach_quantize),
    ),
)
