"""accelerate: its settings ask for FP8 and a recipe, whether or not a layer is then converted."""

from __future__ import annotations

import functools
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook, leave_out_misaligned
from ..events import Layer, Option
from ..patching import FAILED, After, Call
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

# Each option's variable, and its default, which the launcher exports whether it was asked or not.
_RECIPE = {
    "fp8_format": ("FORMAT", "hybrid"),
    "margin": ("MARGIN", "0"),
    "amax_history_len": ("AMAX_HISTORY_LEN", "1024"),
    "amax_compute_algo": ("AMAX_COMPUTE_ALGO", "most_recent"),
}


def _attach(probe: Probe, module: Any) -> None:
    # The Trainer's bf16=True overrides the launcher, and some releases overwrite the variable.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")

    def building(accelerator: Any, *_: Any, **kwargs: Any) -> After:
        def built(result: Any) -> None:
            if result is FAILED:
                return
            # On a GPU without FP8, accelerate changes its own setting and only warns.
            asked = (launched, kwargs.get("mixed_precision"), accelerator.mixed_precision)
            if "fp8" in asked or getattr(accelerator, "fp8_enabled", False):
                describe = functools.partial(leave_out_misaligned, "accelerate")
                probe.descriptions.describers.append(describe)
                _request(probe, vars(accelerator))

        return built

    probe.descriptions.hooks.observe(module.Accelerator, "__init__", building)


def _request(probe: Probe, attributes: dict[str, Any]) -> None:
    """Record the script's own recipe, or else that of the launcher's config."""
    handler = attributes.get("te_recipe_handler") or attributes.get("fp8_recipe_handler")

    def setting(name: str, variable: str) -> str:
        given = getattr(handler, name, None)
        return str(os.environ.get(f"ACCELERATE_FP8_{variable}", "") if given is None else given)

    backend = "TE" if attributes.get("te_recipe_handler") else setting("backend", "BACKEND")
    is_te = backend.upper().endswith("TE") and not attributes.get("ao_recipe_handler")
    is_mx = setting("use_mxfp8_block_scaling", "USE_MXFP8_BLOCK_SCALING").lower() in ("true", "1")
    probe.request(
        "mxfp8" if is_te and is_mx else "fp8", "framework", "accelerate's mixed_precision"
    )
    if is_te:
        probe.record.write(Option("accelerate.backend", "TE"))
        for name, (variable, default) in _RECIPE.items():
            if (value := setting(name, variable)).lower() not in ("", default):
                probe.record.write(Option(f"recipe.{name}", value))


def _attach_torchao(probe: Probe, module: Any) -> None:
    """Unless it is given a filter, accelerate keeps a model's first and last layer from torchao."""
    kept_high: weakref.WeakSet[Any] = weakref.WeakSet()

    def converting(model: Any, config: Any = None, module_filter_func: Any = None) -> None:
        if module_filter_func is None:
            names = filter(None, module.find_first_last_linear_layers(model))
            kept_high.update(map(model.get_submodule, names))

    def describe(layer: Layer, placement: Placement) -> None:
        if placement.chain[-1] in kept_high:
            layer.declared, layer.declared_by = "bf16", "accelerate's default filter"

    probe.descriptions.hooks.observe(module, "convert_model_to_fp8_ao", converting)
    probe.descriptions.describers.append(describe)


def _state_folder(call: Call) -> Any:
    project = call.args[0].project_configuration
    if call["input_dir"] or not project.automatic_checkpoint_naming:
        return call["input_dir"] or call["output_dir"]
    is_loading = call.function.__name__ == "load_state"
    return f"{project.project_dir}/checkpoints/checkpoint_{project.iteration - is_loading}"


def _next_state(call: Call) -> Path:
    folder = Path(_state_folder(call))
    call.args[0].project_configuration.iteration += 1
    return folder


_STATE = Saver(
    "accelerate's state",
    ("accelerate.accelerator:Accelerator.save_state",),
    result=_next_state,
    may_write=lambda call: not is_remote(_state_folder(call)),
    needs_peers=True,
    folder=_state_folder,
    loaders=("accelerate.accelerator:Accelerator.load_state",),
)
ADAPTER = Adapter(
    ("accelerate",),
    hooks=(
        Hook(["accelerate.accelerator"], _attach, reads="accelerate's mixed_precision"),
        Hook(["accelerate.utils.ao"], _attach_torchao),
    ),
    savers=[_STATE],
)
