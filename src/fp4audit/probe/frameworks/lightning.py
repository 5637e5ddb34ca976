"""Lightning and Fabric: the Transformer Engine precision plugin."""

from typing import Any

from ..core import Probe
from ..hooks import After
from .recipes import describe_recipe


def attach(probe: Probe, module: Any) -> None:
    def building(plugin: Any, *_: Any, **__: Any) -> After:
        def built(_result: Any) -> None:
            recipe = describe_recipe(getattr(plugin, "recipe", None))
            precision = (recipe and recipe.precision) or "fp8"
            probe.request(precision, "framework", "Lightning's TransformerEnginePrecision")

        return built

    probe.hooks.patch(module.TransformerEnginePrecision, "__init__", building)
