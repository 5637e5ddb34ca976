"""BioNeMo's recipes: a model's config lists the precision of each block.

They are scripts that people copy, with no package to import, so the list is found in the model.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook
from ..backends.recipes import describe_recipe
from ..events import Layer, Option, Request

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

_ORIGIN = "the model's layer_precision"


def _attach(probe: Probe, _torch: Any) -> None:
    probe.descriptions.describers.append(functools.partial(_describe, probe))


def _describe(probe: Probe, layer: Layer, placement: Placement) -> None:
    chain, names = placement.chain, placement.names
    for owner, blocks, number in zip(chain, chain[1:], names[1:], strict=False):
        # vars(), because a config may answer any name, or raise.
        plan = getattr(vars(owner).get("config"), "__dict__", {}).get("layer_precision")
        is_block = number.isdecimal() and layer.kind == "linear"
        if is_block and isinstance(plan, Sequence) and len(plan) == len(vars(blocks)["_modules"]):
            probe.record.write(Option("bionemo.plan", "listed"))
            _declare(probe, layer, _precisions(plan, owner), int(number), names[-1])
            return


def _precisions(plan: Sequence[str | None], owner: Any) -> list[str]:
    """Each block's. The script drops the list of a format that was not also enabled."""
    given = dict(word.lstrip("+").partition("=")[::2] for word in sys.argv)
    listed = {
        int(number): name
        for name in ("fp8", "fp4")
        if f"{name}_config.enabled" not in given
        for number in re.findall(r"\d+", given.get(f"{name}_layers", ""))
    }
    recipe = describe_recipe(vars(owner).get("_fp8_recipe"))
    names = {"fp8": (recipe and recipe.precision) or "fp8", "fp4": "nvfp4"}
    return [names.get(name or listed.get(at, ""), "bf16") for at, name in enumerate(plan, 1)]


def _declare(probe: Probe, layer: Layer, precisions: list[str], block: int, name: str) -> None:
    """The lowest is the job's request, which `--expect` may overrule. Other blocks refine it."""
    lowest = next((each for each in ("nvfp4", "mxfp8", "fp8") if each in precisions), None)
    if lowest is None:
        return
    probe.record.write(Request(lowest, "framework", _ORIGIN))
    is_router = layer.maps_to_experts or name == "gate"
    if precisions[block] != lowest and not is_router:
        layer.declared, layer.declared_by = precisions[block], _ORIGIN


ADAPTER = Adapter((), hooks=[Hook(["torch"], _attach)])
