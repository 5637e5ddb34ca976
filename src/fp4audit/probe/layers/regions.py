"""Finds the layer behind a GEMM of compiled code, which runs no modules.

Layers of one shape and kind are taken to run in the order of their definition. The compiler may
swap two of them, but these ran alike. Where the count shows that one is left out or called twice,
they get no names of their own.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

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
