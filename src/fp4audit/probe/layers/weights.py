"""What a module's parameters tell of the GEMMs that it may run."""

from collections.abc import Collection
from typing import Any

_PRECISIONS = {"NVFP4": "nvfp4", "MXFP8": "mxfp8", "Float8": "fp8"}


def matrices(module: Any) -> dict[str, Any]:
    """A module's own parameters of two or more dimensions."""
    return {name: p for name, p in module._parameters.items() if p is not None and p.dim() > 1}


def parametrizations(module: Any) -> dict[str, Any]:
    # A scripted module's children are no dict.
    return dict(dict(module._modules.items()).get("parametrizations") or {})


def features(module: Any) -> tuple[Any, Any]:
    return vars(module).get("in_features"), vars(module).get("out_features")


def fits(matrix: Any, k: int, n: int) -> bool:
    return tuple(matrix.shape[-2:]) in ((n, k), (k, n))


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def stacks_of(region: Any, k: int, n: int) -> list[Any]:
    """The modules that hold experts of this size as one tensor."""
    return [
        module
        for module in region.modules()
        if any(w.dim() > 2 and fits(w, k, n) for w in matrices(module).values())
    ]


def converted_to(module: Any) -> str | None:
    """The precision that a module's class is made for. Newer recipes wrap the weight instead."""
    return next(filter(None, map(precision_of_class, [module, *matrices(module).values()])), None)


def precision_of_class(value: Any) -> str | None:
    names = [
        cls.__name__
        for cls in type(value).__mro__
        if cls.__module__.startswith(("torchao", "torchtitan"))
    ]
    return next(
        (p for name in names for start, p in _PRECISIONS.items() if name.startswith(start)), None
    )


def weights_of(layer: Any) -> list[Any]:
    """A fused module has a weight for each of its layers, and experts have several for one."""
    weights = matrices(layer.owner())
    named = [w for name, w in weights.items() if name.removesuffix("_weight") == layer.suffix]
    return named or list(weights.values())


def weight_of(layer: Any, group: int | None) -> Any:
    """The one matrix that a GEMM of Transformer Engine, or a group of it, stands for."""
    weights = {} if layer.owner() is None else matrices(layer.owner())
    return weights.get(weight_name(layer, group))


def weight_name(layer: Any, group: int | None) -> str:
    if group is not None:
        return f"weight{group}"
    return f"{layer.suffix}_weight" if layer.suffix else "weight"


def gradient_of(weight: Any) -> Any:
    """Where Wgrad accumulates into main_grad, .grad is a placeholder."""
    gradient = getattr(weight, "main_grad", None)
    return local(weight.grad if gradient is None else gradient)


def is_frozen(layer: Any) -> bool:
    return layer.owner() is not None and are_frozen(weights_of(layer))


def are_frozen(weights: Collection[Any]) -> bool:
    return bool(weights) and not any(weight.requires_grad for weight in weights)
