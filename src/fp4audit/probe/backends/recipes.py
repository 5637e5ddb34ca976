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
# As it is built, the recipe turns each flag into a field for some operands. Only those count.
NVFP4_OPTIONS = {
    "disable_rht": ("random_hadamard_transform", "fwd_inp", "bwd_grad"),
    "disable_stochastic_rounding": ("stochastic_rounding", "bwd_grad"),
    "disable_2d_quantization": ("fp4_2d_quantization", "fwd_weight"),
}
_FP8_OPTIONS = ("fp8_dpa", "fp8_mha", "margin", "amax_history_len")
_OPTIONS = ("backward_override", *_FP8_OPTIONS)


@functools.cache
def recipe_name(class_: type) -> str | None:
    return next((cls.__name__ for cls in class_.__mro__ if cls.__name__ in RECIPES), None)


def describe_recipe(recipe: Any) -> Recipe | None:
    if (name := recipe_name(recipe.__class__)) is None:
        return None
    precision, scaling = RECIPES[name]
    options = {option: getattr(recipe, option) for option in _OPTIONS if hasattr(recipe, option)}
    for option, (field, *operands) in NVFP4_OPTIONS.items():
        if all(fields := [getattr(recipe, f"fp4_quant_{each}", None) for each in operands]):
            options[option] = not all(getattr(each, field) for each in fields)
    options["fp8_format"] = getattr(getattr(recipe, "fp8_format", None), "name", None)
    if algorithm := getattr(recipe, "amax_compute_algo", None):
        options["amax_compute_algo"] = algorithm if isinstance(algorithm, str) else "custom"
    return Recipe(name, precision, scaling, options)
