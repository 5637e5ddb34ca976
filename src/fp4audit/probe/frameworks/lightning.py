"""Lightning and Fabric: the Transformer Engine precision plugin."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook, leave_out_misaligned
from ..backends.recipes import describe_recipe
from ..patching import After, Call
from ..protection.skipping import Saver

if TYPE_CHECKING:
    from ..core import Probe


def _attach(probe: Probe, module: Any) -> None:
    def building(plugin: Any, *_: Any, **__: Any) -> After:
        def built(_result: Any) -> None:
            recipe = describe_recipe(getattr(plugin, "recipe", None))
            precision = (recipe and recipe.precision) or "fp8"
            probe.request(precision, "framework", "Lightning's TransformerEnginePrecision")
            describe = functools.partial(leave_out_misaligned, "Lightning")
            probe.descriptions.describers.append(describe)

        return built

    probe.descriptions.hooks.observe(module.TransformerEnginePrecision, "__init__", building)


def _steps_to_go(call: Call) -> Any:
    return call["trainer"].estimated_stepping_batches - call["trainer"].global_step


_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_CHECKPOINT = Saver(
    "Lightning's checkpoint",
    tuple(
        f"{package}.callbacks.{method}"
        for package in _TRAINERS
        for method in (
            "model_checkpoint:ModelCheckpoint._save_checkpoint",
            "model_checkpoint:ModelCheckpoint._remove_checkpoint",
            "on_exception_checkpoint:OnExceptionCheckpoint.on_exception",
        )
    ),
    steps_to_go=_steps_to_go,
)
_PLUGINS = [
    f"{fabric}.plugins.precision.transformer_engine"
    for fabric in ("lightning.fabric", "lightning_fabric")
]
ADAPTER = Adapter(
    ("lightning", "pytorch_lightning"),
    hooks=(Hook(_PLUGINS, _attach, reads="Lightning's precision plugin"),),
    savers=[_CHECKPOINT],
    evaluators=[f"{package}.loops.evaluation_loop:_EvaluationLoop.run" for package in _TRAINERS],
)
