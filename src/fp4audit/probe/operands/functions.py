"""The tensors of torchao's and hand-written quantized layers, taken at their edges.

Such a layer casts and rescales in any way it likes. But a module that is nothing but one
autograd.Function of its input and its weight stands for their product.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..layers.weights import local
from ..numerics.samples import UnseenError
from .tap import Tap

_TRANSPOSES = re.compile(r"(T|Transpose|Permute)Backward\d")
_KEEPS_VALUES = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|Clone|ToCopy|Squeeze)Backward\d|_UnwrapWeightBackward"
)


class Gradients(NamedTuple):
    """Of a layer's output, and what it made of that. None is one that it did not give."""

    output: Any
    input: Any
    weight: Any


class Edges:
    """One call of such a module. Raises UnseenError if it was no plain product."""

    def __init__(self, module: Any, x: Any, y: Any) -> None:
        self.bias = getattr(module, "bias", None)
        # A frozen layer whose input needs no gradient leaves no graph to prove it one by.
        self.is_proved = y.grad_fn is not None
        self._node = _function_of(y, self.bias is not None) if self.is_proved else None
        self._places = _place_of(self._node, x), _place_of(self._node, module.weight)
        self.needs = {"dgrad": x.requires_grad, "wgrad": module.weight.requires_grad}
        outputs, inputs = local(module.weight).shape
        if (local(x).shape[-1], local(y).shape[-1]) != (inputs, outputs):
            raise UnseenError("not-a-product")

    def on_backward(self, tap: Tap, callback: Callable[[Gradients], object]) -> None:
        # The node holds its hook, so that must not hold the node.
        places = self._places

        def returned(results: Any, given: Any) -> None:
            callback(Gradients(given[0], *(_result_at(results, place) for place in places)))

        if self._node:
            self._node.register_hook(partial(tap.hooks.guarded, tap.quietly, returned))


def _result_at(results: Any, place: tuple[int, bool] | None) -> Any:
    if place is None or (result := results[place[0]]) is None:
        return None
    return unwrapped(result).mT if place[1] else result


def is_linear(module: Any) -> bool:
    if module is None or getattr(module, "weight", None) is None or module.weight.dim() != 2:
        return False
    return {name for name, _ in module.named_parameters()} <= {"weight", "bias"}


def _function_of(output: Any, has_bias: bool) -> Any:
    """The autograd.Function whose result this is, but for its shape, type and bias."""
    node = output.grad_fn
    while node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
        if has_bias and node.name() == "AddBackward0":
            has_bias = False
        elif not _KEEPS_VALUES.fullmatch(node.name()):
            break
        node = node.next_functions[0][0]
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        raise UnseenError("not-a-product")
    return node


def _place_of(function: Any, tensor: Any) -> tuple[int, bool] | None:
    """Which of a function's inputs this tensor is, and whether it was transposed on the way."""
    if function is None or not tensor.requires_grad:
        return None
    for place, (node, _) in enumerate(function.next_functions):
        is_transposed = False
        while node is not None:
            if node is tensor.grad_fn or getattr(node, "variable", None) is tensor:
                return place, is_transposed
            transposes = bool(_TRANSPOSES.fullmatch(node.name())) and tensor.dim() == 2
            if not (transposes or _KEEPS_VALUES.fullmatch(node.name())):
                break
            node, is_transposed = node.next_functions[0][0], is_transposed ^ transposes
    raise UnseenError("not-a-product")


def unwrapped(tensor: Any) -> Any:
    """Without the subclasses of DTensor and torchao. A gather may have quantized a weight."""
    tensor = local(tensor)
    if is_cast(tensor):
        return tensor.to_original_precision()
    inner = [getattr(tensor, name, None) for name in ("_tensor", "_data")]
    return next((x for x in inner if x is not None and x.dtype == tensor.dtype), tensor)


def is_cast(tensor: Any) -> bool:
    """Whether torchao has already quantized it."""
    return hasattr(local(tensor), "to_original_precision")
