"""accelerate: `mixed_precision="fp8"` asks for FP8, whether or not a layer is then converted."""

from typing import Any

from ..core import Probe
from ..hooks import FAILED, After


def attach(probe: Probe, module: Any) -> None:
    def building(accelerator: Any, *_: Any, **kwargs: Any) -> After:
        def built(result: Any) -> None:
            if result is FAILED:
                return
            # On a GPU without FP8, accelerate changes its own setting and only warns.
            asked = (kwargs.get("mixed_precision"), accelerator.mixed_precision)
            if "fp8" in asked or getattr(accelerator, "fp8_enabled", False):
                handler = getattr(accelerator, "te_recipe_handler", None)
                is_mx = getattr(handler, "use_mxfp8_block_scaling", False)
                probe.request(
                    "mxfp8" if is_mx else "fp8", "framework", "accelerate's mixed_precision"
                )

        return built

    probe.hooks.patch(module.Accelerator, "__init__", building)
