"""The owners of GEMMs, and the search for the one whose weight a plain PyTorch GEMM uses."""

import re
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .callers import Callers
from .copies import may_be_copy
from .lineage import is_made_of_weights, leaf_of
from .regions import Regions
from .weights import features, fits, local, matrices, parametrizations, stacks_of

T = TypeVar("T")
LINEAR, PRODUCT, OPTIMIZER = "linear", "product", "optimizer"
_READS_DATA = re.compile("Embedding|Convolution|ScaledDotProduct")
_MOST_NODES = 128  # no weight takes as many operations to make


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
    # Of its latest plain PyTorch Fprop, to tell a repetition from a Dgrad of the same shape.
    call_style: tuple[Any, ...] = ()
    address: int = 0
    storage: Any = None  # a weak reference to what lies at that address, in compiled code
    has_live_input: bool = False  # that Fprop's input needed a gradient
    compiled: bool = False
    is_left_out: bool = False  # its compiled region keeps nothing of its weight for a Dgrad
    hides_operands: bool = False  # a GEMM of it was given only quantized buffers
    is_graphed: bool = False  # one was captured, and so may run without any hook

    def owner(self) -> Any:
        return self.module() if self.module else None

    def is_freed(self) -> bool:
        return self.module is not None and self.module() is None


class Layers:
    def __init__(self) -> None:
        self.all: list[Layer] = []  # in the order of their first call
        self._by_key: dict[tuple[Any, ...], Layer] = {}
        self._turns: dict[tuple[int, int, int], int] = {}
        self._addresses: dict[int, dict[int, tuple[Any, str]]] = {}
        self._roots: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stores_transposed = WeakIdKeyDictionary()  # by module
        self._copies: dict[tuple[str | None, Any], bool] = {}  # by line and the weight's shape
        self._regions = Regions()
        self.unpadded = self._regions.unpadded
        self._shards = WeakIdKeyDictionary()  # the addresses of each root's DTensors

    def add_module(self, module: Any, /, *_: Any, **__: Any) -> None:
        """Note one that has children or parameters, since no module knows its parents."""
        self._modules[id(module)] = module

    def modules(self) -> list[Any]:
        """Those noted and the roots, if they have their attributes. Any thread may add more."""
        noted = (each() for each in (*self._modules.valuerefs(), *self._roots.valuerefs()))
        built = {id(x): x for x in noted if "_parameters" in getattr(x, "__dict__", ())}
        return list(built.values())

    def add_root(self, root: Any) -> None:
        if root is not None:
            self._roots[id(root)] = root

    def roots(self) -> list[Any]:
        return list(self._roots.values())

    def linear(self) -> list[Layer]:
        """Those whose module is known, and still alive."""
        return [each for each in self.all if each.kind == LINEAR and each.owner() is not None]

    def is_shard(self, tensor: Any) -> bool:
        """Whether this is a rank's part of a parameter that is a DTensor."""
        for root in self.roots():
            if root not in self._shards:
                parts = (local(each) for each in root.parameters() if local(each) is not each)
                self._shards[root] = {x.data_ptr() for x in parts if type(x) is torch.Tensor}
        return any(tensor.data_ptr() in each for each in self._shards.values())

    def get(self, kind: str, module: Any, suffix: str, k: int, n: int) -> Layer:
        key = (kind, id(module), suffix)
        layer = self._by_key.get(key)
        if layer is None:
            forget = partial(self._by_key.pop, key)  # before another module can get its id
            reference = None if module is None else weakref.ref(module, forget)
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
        self._regions.end_step()

    def with_weight(
        self, where: Callers, weight: Any, k: int, n: int, is_quantized: bool = False, m: int = 0
    ) -> Layer | None:
        """The linear layer that has this operand, of k rows and n columns, as its weight."""
        module = where.module
        if module is not None and _is_linear(module, k, n):
            return self.get(LINEAR, module, "", k, n)
        if layer := self.with_parameter(where, weight, k, n):
            return layer
        if module is not None:
            # Attention has a layer's sizes where its tokens are as many as that layer is wide.
            may_attend = where.compiled and not is_quantized and m in (k, n)
            if may_attend and self._regions.is_activation(module, weight, k, n):
                return None
            is_batched = weight.dim() > 2
            names = [
                name
                for name, matrix in matrices(module).items()
                if fits(matrix, k, n) and (matrix.dim() > 2 or not is_batched)
            ]
            if names and not _is_activation(weight, module):
                return self._in_turn(module, names, k, n)
            if where.compiled and (not is_batched or stacks_of(module, k, n)):
                return self.in_compiled_region(module, k, n, is_quantized, is_batched)
        leaf = leaf_of(weight)
        if (leaf.requires_grad and leaf.is_leaf) or is_made_of_weights(weight):
            place = "" if module is not None else f"@{where.source}"
            return self.get(LINEAR, module, f"{k}x{n}{place}", k, n)
        return None

    def with_parameter(self, where: Callers, operand: Any, k: int, n: int) -> Layer | None:
        """The same, but only where the operand is a parameter or a view or cast of one."""
        leaf = leaf_of(operand)
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            return None
        address = leaf.data_ptr()
        # Tied weights have two owners; the module that is running comes first. A fused loss is
        # handed the weight of a model that has already returned.
        others = self.roots() if type(leaf) is torch.nn.Parameter else []
        for scope in (where.module, where.root, *others):
            owner = None if scope is None else self._addresses_in(scope).get(address)
            if owner and _is_still_at(address, *owner):
                return self._of_weight(*owner, k, n)
        return None

    def with_copy_of(self, where: Callers, operand: Any, weight: Any) -> Layer | None:
        """The same for a cast of some of this weight's rows. Values tell, once for each line."""
        (k, n), key = operand.shape, (where.source, weight.shape)
        if key not in self._copies:
            self._copies[key] = any(may_be_copy(operand, x) for x in weight.detach().split(n))
        return self.with_parameter(where, weight, k, len(weight)) if self._copies[key] else None

    def _in_turn(self, module: Any, names: list[str], k: int, n: int) -> Layer:
        """The first weight that a module uses shows which way round it stores them all."""
        weights = matrices(module)
        if k != n:
            is_transposed = weights[names[0]].shape[-1] == k
            last = k if self._stores_transposed.setdefault(module, is_transposed) else n
            names = [name for name in names if weights[name].shape[-1] == last] or names
        return self._of_weight(module, self.take_turn(module, names, k, n), k, n)

    def _of_weight(self, module: Any, name: str, k: int, n: int) -> Layer:
        is_only_weight = name == "weight" or (len(matrices(module)) == 1 and not module._modules)
        return self.get(
            LINEAR, module, "" if is_only_weight else name.removesuffix("_weight"), k, n
        )

    def in_compiled_region(
        self, region: Any, k: int, n: int, is_quantized: bool, is_batched: bool = False
    ) -> Layer:
        if is_batched and len(stacks := stacks_of(region, k, n)) == 1:
            names = [name for name, w in matrices(stacks[0]).items() if fits(w, k, n)]
            return self._in_turn(stacks[0], names, k, n)
        if (
            not is_batched
            and (module := self._regions.next(region, k, n, is_quantized)) is not None
        ):
            return self.get(LINEAR, module, "", k, n)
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


def type_name_of(module: Any) -> str:
    package = type(module).__module__.partition(".")[0]
    prefix = {"torch": "nn.", "transformer_engine": "te."}.get(package, "")
    return prefix + type(module).__name__


def _is_activation(operand: Any, module: Any) -> bool:
    """Whether autograd shows that it comes from the data, though it has a weight's sizes."""
    nodes, own = (
        [operand.grad_fn] if operand.grad_fn else [],
        set(map(id, matrices(module).values())),
    )
    for node in nodes:
        leaf = getattr(node, "variable", None)
        is_data = not (leaf is None or isinstance(leaf, torch.nn.Parameter) or id(leaf) in own)
        if is_data or _READS_DATA.match(node.name()) or len(nodes) > _MOST_NODES:
            return True
        nodes += {before for before, _ in node.next_functions if before}.difference(nodes)
    return False


def _is_still_at(address: int, module: Any, name: str) -> bool:
    """FSDP frees a weight within the step, and another tensor may get its memory."""
    matrix: Any = matrices(module).get(name)
    return type(matrix) in (torch.Tensor, torch.nn.Parameter) and matrix.data_ptr() == address


def _is_linear(module: Any, k: int, n: int) -> bool:
    if features(module) == (k, n):
        return True
    if "weight" in (made := parametrizations(module)):
        original = made["weight"]._parameters.get("original")
        return original is not None and original.dim() == 2 and fits(original, k, n)
    # An output layer with a tied weight has a place for one, and is handed the embedding's.
    lacks_weight = (vars(module) | dict(module._parameters.items())).get("weight", ...) is None
    return not module._modules and ("in_features" in vars(module) or lacks_weight)
