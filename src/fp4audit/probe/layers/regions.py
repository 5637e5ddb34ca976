"""Finds the layer behind a GEMM of compiled code, which runs no modules.

Layers of one shape and kind are taken to run in the order of their definition. The compiler may
swap two of them, but these ran alike. Where the count shows that one is left out or called twice,
they get no names of their own.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..numerics.samples import is_readable
from .callers import generated_line
from .copies import may_be_copy
from .weights import converted_to, features, fits, local, matrices

_Kind = tuple[int, int, bool]  # the sizes, and whether it is quantized


@dataclass
class _Queue:
    modules: list[Any]
    kind: _Kind
    uneven: set[_Kind]  # its region's kinds that get no names
    call: int = -1  # of the region, by its autograd node
    turn: int = 0

    def close(self) -> None:
        if self.turn % (len(self.modules) or 1):
            self.uneven.add(self.kind)
        self.turn = 0


class Regions:
    def __init__(self) -> None:
        self._queues: dict[tuple[int, _Kind], _Queue] = {}
        self._uneven: WeakKeyDictionary[Any, set[_Kind]] = WeakKeyDictionary()
        self._products: dict[tuple[str, int], bool] = {}  # by the line of generated code
        self._sizes: WeakKeyDictionary[Any, dict[tuple[int, int], tuple[int, int]]]
        self._sizes = WeakKeyDictionary()

    def unpadded(self, region: Any, k: int, n: int) -> tuple[int, int]:
        """The sizes of the layer behind a GEMM that the compiler may have padded."""
        sizes = self._sizes.setdefault(region, {})
        if (k, n) not in sizes:
            own = {pair for pair in map(features, region.modules()) if all(pair)}
            near = [(a, b) for a, b in own if k in (a, padded(a)) and n in (b, padded(b))]
            sizes[k, n] = near[0] if len(near) == 1 else (k, n)
        return sizes[k, n]

    def is_activation(self, region: Any, operand: Any, k: int, n: int) -> bool:
        """Whether an operand with the sizes of some of the region's weights is none of them.

        Autograd shows nothing here, so its values are looked at, once for each line of the code.
        """
        if (line := generated_line()) is None:
            return False
        if line not in self._products:
            weights = [w for each in region.modules() for w in matrices(each).values()]
            parts = (part for each in weights for part in _parts(each, k, n))
            has_sizes = any(fits(each, k, n) for each in weights)
            self._products[line] = has_sizes and not any(may_be_copy(operand, x) for x in parts)
        return self._products[line]

    def next(self, region: Any, k: int, n: int, is_quantized: bool) -> Any:
        key = id(region), (kind := (k, n, is_quantized))
        if (queue := self._queues.get(key)) is None:
            uneven = self._uneven.setdefault(region, set())
            queue = self._queues[key] = _Queue(_candidates(region, *kind), kind, uneven)
        if queue.call != (call := torch.autograd._get_sequence_nr()):
            queue.close()
            queue.call = call
        if not queue.modules or kind in queue.uneven:
            return None
        queue.turn += 1
        return queue.modules[(queue.turn - 1) % len(queue.modules)]

    def end_step(self) -> None:
        """No module is to be kept alive."""
        for queue in self._queues.values():
            queue.close()
        self._queues.clear()


def padded(size: int) -> int:
    """Inductor pads a 16-bit GEMM where it has timed that to be faster."""
    return -(-size // 8) * 8


def _parts(weight: Any, k: int, n: int) -> list[Any]:
    """What a GEMM of these sizes may read of a weight, which it may split or join with others."""
    if not is_readable(weight) or weight.dim() != 2:
        return [weight] if k in weight.shape[-2:] else []
    axes = (axis for axis in (0, 1) if weight.shape[1 - axis] == k)
    return [part for axis in axes for part in weight.detach().split(n, axis)]


def _candidates(region: Any, k: int, n: int, is_quantized: bool) -> list[Any]:
    fitting = [
        (module, local(weight).shape)
        for module in region.modules()
        for weight in matrices(module).values()
        if weight.dim() == 2 and fits(local(weight), k, n)
    ]
    # nn.Linear stores (out, in), which tells an up projection from a down projection.
    linear = [m for m, shape in fitting if all(features(m)) and tuple(shape) == (n, k)]
    # A sharded weight has its true size only in the module's attributes.
    linear = linear or [m for m in region.modules() if features(m) == (k, n)]
    modules = linear or list(dict.fromkeys(module for module, _ in fitting))
    return [m for m in modules if bool(converted_to(m)) == is_quantized] or modules
