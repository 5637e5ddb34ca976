"""What a Transformer Engine recipe object asks for."""

import functools
from typing import Any

from ..events import Recipe

RECIPES = {
    "DelayedScaling": ("fp8", "delayed"),
    "Float8CurrentScaling": ("fp8", "current"),
    "Float8BlockScaling": ("fp8", "block"),
    "MXFP8BlockScaling": ("mxfp8", None),
    "NVFP4BlockScaling": ("nvfp4", None),
    # Its quantizers may be of any format; the operands of its GEMMs tell.
    "CustomRecipe": (None, None),
}
_NVFP4_OPTIONS = ("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization")
_FP8_OPTIONS = ("fp8_dpa", "fp8_mha", "margin", "amax_history_len")
_OPTIONS = ("backward_override", *_FP8_OPTIONS, *_NVFP4_OPTIONS)


@functools.cache
def recipe_name(class_: type) -> str | None:
    return next((cls.__name__ for cls in class_.__mro__ if cls.__name__ in RECIPES), None)


def describe_recipe(recipe: Any) -> Recipe | None:
    if (name := recipe_name(recipe.__class__)) is None:
        return None
    precision, scaling = RECIPES[name]
    options = {option: getattr(recipe, option) for option in _OPTIONS if hasattr(recipe, option)}
    options["fp8_format"] = getattr(getattr(recipe, "fp8_format", None), "name", None)
    if algorithm := getattr(recipe, "amax_compute_algo", None):
        options["amax_compute_algo"] = algorithm if isinstance(algorithm, str) else "custom"
    return Recipe(name, precision, scaling, options)
