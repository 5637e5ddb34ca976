"""The tensors of torchao's and hand-written quantized layers, taken at their edges.

Such a layer casts and rescales in any way it likes. But a module that is nothing but one
autograd.Function of its input and its weight stands for their product.
"""

import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..layers.weights import features, local, parametrizations
from ..numerics.samples import UnseenError
from ..patching import Patches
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


class Weights(NamedTuple):
    """Those of one call. A module that holds its own will do as well."""

    weight: Any
    bias: Any


class Parametrized:
    """Takes the weights that a call has worked out. Asking the module would do that again."""

    def __init__(self, tap: Tap) -> None:
        self._tap, self._hooks = tap, Patches()
        self._made: dict[int, Any] = {}  # by the id of the parametrization

    def follow(self, module: Any) -> None:
        def keep(parametrization: Any, _: Any, result: Any) -> None:
            if torch.is_grad_enabled():
                self._made[id(parametrization)] = result

        for each in parametrizations(module).values():
            hook = self._tap.hooks.wrap(lambda *_: None, keep)
            self._hooks.hold(partial(each.register_forward_hook, hook))
        self._hooks.apply()

    def take(self, module: Any) -> Weights:
        made = {name: self._made.pop(id(x), None) for name, x in parametrizations(module).items()}
        if any(each is None for each in made.values()):
            return Weights(None, None)
        return Weights(
            *(made[x] if x in made else getattr(module, x, None) for x in Weights._fields)
        )

    def clear(self) -> None:
        self._hooks.undo()
        self._hooks, self._made = Patches(), {}


class Edges:
    """One call of such a module. Raises UnseenError if it was no plain product."""

    def __init__(self, module: Any, x: Any, y: Any) -> None:
        if module.weight is None:
            raise UnseenError("hidden")
        self.bias = getattr(module, "bias", None)
        # A frozen layer whose input needs no gradient leaves no graph to prove it one by.
        self.is_proved = y.grad_fn is not None
        self._node = _function_of(y, self.bias is not None) if self.is_proved else None
        self._places = _place_of(self._node, x), _place_of(self._node, module.weight)
        self.needs = {"dgrad": x.requires_grad, "wgrad": module.weight.requires_grad}
        self.number = self._node._sequence_nr() if self._node else None
        sizes, shape = (local(y).shape[-1], local(x).shape[-1]), local(module.weight).shape
        # Experts are stored either way round.
        if sizes != shape[-2:] and (len(shape) == 2 or sizes[::-1] != shape[-2:]):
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


def is_one_product(module: Any) -> bool:
    """Whether it has only a weight and perhaps a bias: a matrix, experts, or one it works out."""
    made = parametrizations(module)
    own = {name for name, _ in module.named_parameters() if "parametrizations." not in name}
    if not made.keys() | own <= {"weight", "bias", "_flat_param"}:
        return False
    # Between its calls, FSDP1 leaves a layer a flat weight or none.
    if "weight" in made or all(features(module)):
        return True
    weight = getattr(module, "weight", None)
    has_bias = "bias" in own or "bias" in made
    return isinstance(weight, torch.Tensor) and weight.dim() in ((2,) if has_bias else (2, 3))


def is_linear(module: Any) -> bool:
    """Whether it is one product with a matrix that it holds now."""
    is_stored = module is not None and not parametrizations(module) and is_one_product(module)
    return is_stored and getattr(getattr(module, "weight", None), "ndim", 0) == 2


def leads_to(output: Any, tensor: Any) -> bool:
    """Whether a backward pass from this output can reach that tensor."""
    end = tensor.grad_fn
    pending, visited = deque([output.grad_fn]), {None}
    while pending:
        if (node := pending.popleft()) not in visited:
            if node is end or getattr(node, "variable", None) is tensor:
                return True
            visited.add(node)
            pending += [before for before, _ in node.next_functions]
    return output is tensor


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
            transposes = bool(_TRANSPOSES.fullmatch(node.name())) and tensor.dim() > 1
            if not (transposes or _KEEPS_VALUES.fullmatch(node.name())):
                break
            node, is_transposed = node.next_functions[0][0], is_transposed ^ transposes
    raise UnseenError("not-a-product")


def unwrapped(tensor: Any) -> Any:
    """Without the subclasses of DTensor and torchao. A gather may have quantized a weight."""
    tensor = local(tensor)
    if is_cast(tensor):
        return tensor.to_original_precision()
    inner = [getattr(tensor, name, None) for name in ("_tensor", "_data", "elem")]
    return next((x for x in inner if x is not None and x.dtype == tensor.dtype), tensor)


def is_cast(tensor: Any) -> bool:
    """Whether torchao has already quantized it."""
    return hasattr(local(tensor), "to_original_precision")
