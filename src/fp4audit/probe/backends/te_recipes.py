"""What the job asks of Transformer Engine: recipes, autocast regions and quantized weights."""

import functools
import sys
from typing import Any

import torch

from ..core import Probe
from ..events import Layer, Scope
from ..layers.callers import callers, calling_package
from ..layers.naming import Placement
from ..layers.weights import matrices
from ..patching import FAILED, After
from .recipes import RECIPES, describe_recipe, recipe_name
from .te_storage import storage_of


def attach(probe: Probe, _te: Any) -> None:
    observe, partial = probe.gemms.hooks.observe, functools.partial
    quantization = sys.modules["transformer_engine.pytorch.quantization"]
    manager = quantization.FP8GlobalStateManager
    observe(manager, "autocast_enter", partial(_enter, probe))
    observe(manager, "autocast_exit", partial(_exit, probe))
    recipes = sys.modules["transformer_engine.common.recipe"]
    for name in RECIPES:
        if hasattr(recipes, name):
            observe(getattr(recipes, name), "__init__", partial(_built, probe))
    probe.descriptions.describers.append(_quantized_weights)


def _request(probe: Probe, recipe: Any, origin: str, source: str | None = None) -> None:
    described = describe_recipe(recipe)
    if described and described.precision:
        probe.request(described.precision, origin, described.name, source)


def _built(probe: Probe, recipe: Any, *_: Any, **__: Any) -> None:
    if calling_package() != "transformer_engine":
        _request(probe, recipe, "unused-recipe")


def _enter(
    probe: Probe,
    manager: Any,
    enabled: Any = False,
    calibrating: Any = False,
    fp8_recipe: Any = None,
    *_: Any,
    **__: Any,
) -> After:
    misplaced = next((x for x in (enabled, calibrating) if recipe_name(x.__class__)), None)
    if fp8_recipe is None and misplaced is not None:
        state = "positional-recipe"
    elif not enabled:
        state = "calibrating" if calibrating else "disabled"
    else:
        state = "default-recipe" if fp8_recipe is None else "on"
    where = callers()
    # Checkpointing enters the region again, with the recipe that TE itself may have chosen.
    is_replay = torch._C._current_autograd_node() is not None
    if not is_replay:
        _request(probe, misplaced if fp8_recipe is None else fp8_recipe, "recipe", where.source)

    def after(result: Any) -> None:
        if result is FAILED:
            return
        in_force = describe_recipe(manager.get_fp8_recipe()) if enabled else None
        if in_force is None:
            probe.gemms.scopes.append(Scope(state, source=where.source))
            return
        if state != "on":
            _request(probe, manager.get_fp8_recipe(), "default-recipe", where.source)
        probe.record.write(in_force)
        options = in_force.options
        fp8_attention = bool(options.get("fp8_dpa") or options.get("fp8_mha"))
        override = str(options.get("backward_override") or "") or None
        probe.gemms.scopes.append(
            Scope(state, in_force.name, where.source, override, fp8_attention)
        )

    return after


def _exit(probe: Probe, *_: Any, **__: Any) -> None:
    if len(probe.gemms.scopes) > 1:
        probe.gemms.scopes.pop()


def _quantized_weights(layer: Layer, placement: Placement) -> None:
    for weight in matrices(placement.chain[-1]).values():
        if storage := storage_of(weight):
            layer.converted, layer.quantized_weight = storage.format.precision, True
