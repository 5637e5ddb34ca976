"""Lightning and Fabric: the Transformer Engine precision plugin."""

import functools
from typing import Any

from ..core import Probe
from ..hooks import After
from .defaults import leaves_out_misaligned
from .recipes import describe_recipe


def attach(probe: Probe, module: Any) -> None:
    def building(plugin: Any, *_: Any, **__: Any) -> After:
        def built(_result: Any) -> None:
            recipe = describe_recipe(getattr(plugin, "recipe", None))
            precision = (recipe and recipe.precision) or "fp8"
            probe.request(precision, "framework", "Lightning's TransformerEnginePrecision")
            describe = functools.partial(leaves_out_misaligned, "Lightning")
            probe.descriptions.describers.append(describe)

        return built

    probe.hooks.patch(module.TransformerEnginePrecision, "__init__", building)
