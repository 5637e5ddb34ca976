"""Megatron-Core: the precision in its config, the layers that it keeps high, its optimizer."""

import functools
from typing import Any

from ..boundaries import OPTIMIZER
from ..core import Probe
from ..events import Layer, Request
from ..layers.naming import Placement
from .training_loop import optimizer_step


def attach_config(probe: Probe, module: Any) -> None:
    probe.descriptions.describers.append(
        functools.partial(_describe, probe, module.TransformerConfig)
    )


def attach_optimizer(probe: Probe, module: Any) -> None:
    """Megatron's optimizers are no torch optimizers; their `step` also clips and copies."""
    observed: set[type] = set()

    def built(optimizer: Any, *_: Any, **__: Any) -> None:
        probe.boundaries.rely_on(OPTIMIZER)
        if type(optimizer) not in observed:
            observed.add(type(optimizer))
            step = functools.partial(optimizer_step, probe)
            probe.hooks.patch(type(optimizer), "step", step, breaks_graph=True)

    for cls in (module.MegatronOptimizer, module.ChainedOptimizer):
        probe.hooks.patch(cls, "__init__", built)


def _describe(probe: Probe, config_class: type, layer: Layer, placement: Placement) -> None:
    # Read after the first step, because Megatron changes its config once it is built.
    configs = [vars(module).get("config") for module in placement.chain]
    config: Any = next((c for c in reversed(configs) if isinstance(c, config_class)), None)
    if config is None:
        return
    layer_number = _number_globally(placement)
    precision = _precision(getattr(config, "fp4", None), config.fp8 and config.fp8_recipe)
    if precision:
        probe.record.write(Request(precision, "framework", "Megatron's TransformerConfig"))
    per_module = getattr(vars(placement.chain[-1]).get("te_quant_params"), "training_recipe", None)
    is_kept_high = precision and layer_number and _is_bf16_end(config, layer_number)
    if per_module is not None and _overrides(per_module, bool(precision and not is_kept_high)):
        declared = _precision(
            per_module.fp4_quantization_recipe, per_module.fp8_quantization_recipe
        )
        layer.declared, layer.declared_by = declared or "bf16", "Megatron's per-module recipe"
    elif is_kept_high:
        layer.declared, layer.declared_by = "bf16", "Megatron's first_last_layers_bf16"


def _precision(fp4: Any, fp8_recipe: Any) -> str | None:
    if fp4:
        return "nvfp4"
    if not fp8_recipe:
        return None
    return "mxfp8" if getattr(fp8_recipe, "value", fp8_recipe) == "mxfp8" else "fp8"


def _overrides(recipe: Any, is_quantized: bool) -> bool:
    flag = "override_quantized_autocast" if is_quantized else "override_nonquantized_autocast"
    return bool(getattr(recipe, flag, True))


def _number_globally(placement: Placement) -> int | None:
    """Each pipeline stage counts its layers from 0. Name them as a checkpoint does."""
    for position, module in enumerate(placement.chain[1:]):
        number = vars(module).get("layer_number")
        is_decoder_layer = placement.names[position - 2 : position] == ["decoder", "layers"]
        is_bare_block_layer = placement.names[:position] == ["layers"]
        if isinstance(number, int) and (is_decoder_layer or is_bare_block_layer):
            placement.names[position] = str(number - 1)
            return number
    return None


def _is_bf16_end(config: Any, layer_number: int) -> bool:
    if not getattr(config, "first_last_layers_bf16", False):
        return False
    is_first = layer_number <= config.num_layers_at_start_in_bf16
    return bool(is_first or layer_number > config.num_layers - config.num_layers_at_end_in_bf16)
