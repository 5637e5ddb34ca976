"""The three GEMMs of a linear layer as work for the timer, in their real layouts.

Nothing here touches Transformer Engine's global state or a process group, so it is safe inside
any job. Transformer Engine is imported only by the functions that need it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .timer import Passes


class Operands(NamedTuple):
    """Experts stack their weights, and share the tokens evenly."""

    x: Any
    weight: Any
    dy: Any
    experts: int

    @classmethod
    def random(cls, tokens: int, inputs: int, outputs: int, experts: int = 1) -> "Operands":
        # Constant data would draw less power and run faster than training does.
        # A generator of its own leaves the job's random numbers as they were.
        generator = torch.Generator("cuda").manual_seed(0)
        x, weight, dy = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=generator)
            for shape in ((tokens, inputs), (experts * outputs, inputs), (tokens, outputs))
        )
        return cls(x, weight, dy, experts)


def torch_passes(operands: Operands) -> Passes:
    x, weight, dy, _ = operands
    return {
        "fprop": repeated(lambda: torch.mm(x, weight.t())),
        "dgrad": repeated(lambda: torch.mm(dy, weight)),
        "wgrad": repeated(lambda: torch.mm(dy.t(), x)),
    }


def te_passes(operands: Operands, recipe: Any, *, with_casts: bool) -> Passes:
    """Transformer Engine's GEMMs under a recipe, or in BF16 if that is None.

    Casts fall where training has them: the input's and weight's in Fprop, the gradient's in Dgrad.
    """
    roles = {"x": operands.x, "weight": operands.weight, "dy": operands.dy}
    plain = {role: tensor.chunk(operands.experts) for role, tensor in roles.items()}
    quantizers = [_quantizers(recipe) for _ in range(operands.experts)]
    ready: dict[str, list[Any]] = {}

    def cast(role: str) -> None:
        ready[role] = [own[role](part) for own, part in zip(quantizers, plain[role], strict=True)]

    def make(name: str, layout: str, a: str, b: str, like: Any, casts: tuple[str, ...]) -> Any:
        gemm = _gemm(layout, _splits_accumulator(recipe, name), like, operands)

        def run() -> None:
            for role in casts if with_casts else ():
                cast(role)
            gemm(ready[a], ready[b])

        return repeated(run)

    for role in roles:
        cast(role)
    return {
        "fprop": make("fprop", "TN", "weight", "x", operands.dy, ("x", "weight")),
        "dgrad": make("dgrad", "NN", "weight", "dy", operands.x, ("dy",)),
        "wgrad": make("wgrad", "NT", "x", "dy", operands.weight, ()),
    }


def repeated(function: Callable[[], Any]) -> Callable[[int], None]:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            function()

    return run


def _quantizers(recipe: Any) -> dict[str, Callable[[Any], Any]]:
    if recipe is None:
        return dict.fromkeys(("x", "weight", "dy"), lambda tensor: tensor)
    from transformer_engine.pytorch.quantization import RecipeState

    # The slots of te.Linear: input, weight and output; then the gradients of output and input.
    x, weight, _ = RecipeState.create(recipe, mode="forward", num_quantizers=3).make_quantizers()
    dy, _ = RecipeState.create(recipe, mode="backward", num_quantizers=2).make_quantizers()
    for quantizer in (x, weight, dy):
        quantizer.internal = True
        # Otherwise every GEMM call would swizzle the scales again.
        quantizer.optimize_for_gemm = recipe.mxfp8() or recipe.nvfp4()
    return {"x": x, "weight": weight, "dy": dy}


def _splits_accumulator(recipe: Any, pass_: str) -> bool:
    """As te.Linear decides it."""
    options = getattr(recipe, f"fp8_gemm_{pass_}", None)
    return bool(options.use_split_accumulator) if options else pass_ != "fprop"


def _gemm(
    layout: str, splits_accumulator: bool, like: Any, operands: Operands
) -> Callable[[list[Any], list[Any]], Any]:
    """A GEMM of each expert's two operands, with a result of the size of `like`."""
    from transformer_engine.pytorch.cpp_extensions import general_gemm, general_grouped_gemm

    experts = operands.experts
    options = {
        "out_dtype": torch.bfloat16,
        "layout": layout,
        "grad": layout != "TN",
        "use_split_accumulator": splits_accumulator,
    }
    if experts == 1:
        return lambda a, b: general_gemm(a[0], b[0], **options)
    options["m_splits"] = [len(operands.x) // experts] * experts
    if "quantization_params" in inspect.signature(general_grouped_gemm).parameters:
        options["quantization_params"] = [None] * experts
    return lambda a, b: general_grouped_gemm(
        a, b, list(torch.empty_like(like).chunk(experts)), **options
    )
