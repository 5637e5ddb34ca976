"""The owners of GEMMs, and the search for the one whose weight a plain PyTorch GEMM uses."""

import weakref
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .callers import Callers
from .lineage import is_made_of_weights, leaf_of

T = TypeVar("T")
LINEAR, PRODUCT, OPTIMIZER = "linear", "product", "optimizer"


@dataclass(eq=False)
class Layer:
    id: int
    kind: str
    module: "weakref.ref[Any] | None"
    type_name: str | None
    suffix: str  # tells apart the GEMMs of one module
    in_features: int
    out_features: int
    coarse: bool = False  # stands for all layers of one shape in a compiled region

    def owner(self) -> Any:
        return self.module() if self.module else None


class Layers:
    def __init__(self) -> None:
        self.all: list[Layer] = []  # in the order of their first call
        self._by_key: dict[tuple[Any, ...], Layer] = {}
        self._turns: dict[tuple[int, int, int], int] = {}
        self._addresses: dict[int, dict[int, tuple[Any, str]]] = {}

    def get(self, kind: str, module: Any, suffix: str, k: int, n: int) -> Layer:
        key = (kind, id(module), suffix)
        layer = self._by_key.get(key)
        if layer is None or layer.owner() is not module:
            reference = None if module is None else weakref.ref(module)
            type_name = None if module is None else type_name_of(module)
            layer = Layer(len(self.all), kind, reference, type_name, suffix, k, n)
            self._by_key[key] = layer
            self.all.append(layer)
        return layer

    def take_turn(self, module: Any, weights: list[T], k: int, n: int) -> T:
        """A module with several weights of one shape is taken to use them in order."""
        turn = self._turns.get((id(module), k, n), 0)
        self._turns[id(module), k, n] = turn + 1
        return weights[turn % len(weights)]

    def forget_addresses(self) -> None:
        """Parameters may move between steps, and no module is to be kept alive."""
        self._addresses.clear()
        self._turns.clear()

    def with_weight(self, where: Callers, weight: Any, k: int, n: int) -> Layer | None:
        """The linear layer that has this operand, of k rows and n columns, as its weight."""
        module = where.module
        if module is not None and _is_linear(module, k, n):
            return self.get(LINEAR, module, "", k, n)
        if layer := self.with_parameter(where, weight, k, n):
            return layer
        if module is not None:
            is_batched = weight.dim() > 2
            names = [
                name
                for name, matrix in matrices(module).items()
                if _fits(matrix, k, n) and (matrix.dim() > 2 or not is_batched)
            ]
            if names:
                return self._of_weight(module, self.take_turn(module, names, k, n), k, n)
            if where.compiled and not is_batched:
                return self.in_compiled_region(module, k, n)
        leaf = leaf_of(weight)
        if (leaf.requires_grad and leaf.is_leaf) or is_made_of_weights(weight):
            place = "" if module is not None else f"@{where.source}"
            return self.get(LINEAR, module, f"{k}x{n}{place}", k, n)
        return None

    def with_parameter(self, where: Callers, operand: Any, k: int, n: int) -> Layer | None:
        """The same, but only where the operand is a parameter or a view or cast of one."""
        if where.module is None:
            return None
        leaf = leaf_of(operand)
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            return None
        address = leaf.data_ptr()
        # Tied weights have two owners; the module that is running comes first.
        for scope in (where.module, where.root):
            if owner := self._addresses_in(scope).get(address):
                return self._of_weight(*owner, k, n)
        return None

    def _of_weight(self, module: Any, name: str, k: int, n: int) -> Layer:
        is_only_weight = name == "weight" or (len(matrices(module)) == 1 and not module._modules)
        return self.get(
            LINEAR, module, "" if is_only_weight else name.removesuffix("_weight"), k, n
        )

    def in_compiled_region(self, region: Any, k: int, n: int) -> Layer:
        """Compiled code runs no modules, so only a weight's shape can tell the layer."""
        fitting = [m for m in region.modules() if any(_fits(w, k, n) for w in matrices(m).values())]
        # nn.Linear stores (out, in), which tells an up projection from a down projection.
        exact = [m for m in fitting if _features(m) == (k, n)]
        candidates = exact or fitting
        if len(candidates) == 1:
            return self.get(LINEAR, candidates[0], "", k, n)
        layer = self.get(LINEAR, region, f"{k}x{n}", k, n)
        layer.coarse = True
        return layer

    def _addresses_in(self, scope: Any) -> dict[int, tuple[Any, str]]:
        if id(scope) not in self._addresses:
            self._addresses[id(scope)] = {
                matrix.data_ptr(): (module, name)
                for module in scope.modules()
                for name, matrix in matrices(module).items()
                if type(matrix) is torch.nn.Parameter
            }
        return self._addresses[id(scope)]


def matrices(module: Any) -> dict[str, Any]:
    """A module's own parameters of two or more dimensions."""
    return {name: p for name, p in module._parameters.items() if p is not None and p.dim() > 1}


def type_name_of(module: Any) -> str:
    package = type(module).__module__.partition(".")[0]
    prefix = {"torch": "nn.", "transformer_engine": "te."}.get(package, "")
    return prefix + type(module).__name__


def _is_linear(module: Any, k: int, n: int) -> bool:
    if _features(module) == (k, n):
        return True
    # An output layer with a tied weight has a place for one, and is handed the embedding's.
    lacks_weight = (vars(module) | module._parameters).get("weight", ...) is None
    return not module._modules and ("in_features" in vars(module) or lacks_weight)


def _features(module: Any) -> tuple[Any, Any]:
    return vars(module).get("in_features"), vars(module).get("out_features")


def _fits(matrix: Any, k: int, n: int) -> bool:
    return tuple(matrix.shape[-2:]) in ((n, k), (k, n))
