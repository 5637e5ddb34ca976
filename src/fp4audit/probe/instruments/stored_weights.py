"""Holds the weights of quantized layers against their masters, and keeps what ranks compare."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from .. import events
from ..backends.te_storage import read_operand, storage_of
from ..instrument import Instrument, Step, Window
from ..layers.masters import Master, find_masters, has_values, holders, rows_of
from ..layers.owners import LINEAR, Layer
from ..layers.tape import in_custom_function
from ..layers.weights import gradient_of, local, weights_of
from ..numerics.samples import WEIGHT, is_readable, spread
from ..patching import Patches
from ..record import Record
from .gemms import Gemms, Placed

_MOST_EXPERTS = 4
# The widest gap between neighbouring values: relative to them, and to the tensor's largest.
_GAPS = {"e4m3": (2**-3, 2**-16), "e5m2": (2**-2, 0), "e2m1": (2**-1, 1 / 6)}


class StoredWeights(Instrument):
    """Looks before each update of its window. The last look counts: it follows a backward pass."""

    def __init__(self, record: Record, gemms: Gemms, optimizers: "weakref.WeakSet[Any]") -> None:
        super().__init__(record)
        self._gemms, self._optimizers = gemms, optimizers
        self._looks: dict[Layer, events.Weights] = {}
        self._with_gradient: set[Layer] = set()
        self._stepped: set[int] = set()
        self._has_updated = False  # an optimizer with a closure is heard of only afterwards
        self._resting: set[int] = set()  # modules that have run only under no_grad
        self._module_hooks = Patches()

    def attach(self, window: Window, step: Step) -> None:
        # An autograd.Function hides from its GEMMs whether gradients were on.
        layers = {
            x.forward.layer
            for x in _quantized(self._gemms.kinds.values())
            if x.call.backend != "te"
        }
        modules = [layer.owner() for layer in layers if not layer.compiled]
        self._resting = set(map(id, modules))
        hook = self.hooks.wrap(lambda *_: None, self._before_module)
        for module in modules:
            self._module_hooks.hold(partial(module.register_forward_pre_hook, hook))
        self._module_hooks.apply()

    def before_update(self, step: Step, optimizer: Any) -> None:
        has_updated, self._has_updated = self._has_updated, False
        self._stepped.add(id(optimizer))
        layers: dict[Layer, bool] = {}  # whether each is meant to get a gradient
        # An earlier window's GEMMs may have stopped since. Only a graph's can run unseen.
        sites, earlier = self._gemms.placed, self._gemms.kinds.values()
        running = [*sites, *(each for each in earlier if each.forward.layer.is_graphed)]
        for _, forward, _ in _quantized(running):
            is_training = not (forward.no_grad or forward.evaluating)
            is_training &= id(forward.layer.owner()) not in self._resting
            layers[forward.layer] = is_training or layers.get(forward.layer, False)
        ran = {each.forward.layer for each in sites}
        for _, forward, _ in _quantized(each for each in earlier if each.forward.layer not in ran):
            layers.setdefault(forward.layer, False)
        trained = {x: [w for w in weights_of(x) if w.requires_grad] for x in layers}
        sampled = {id(w): w for own in trained.values() for w in own[:_MOST_EXPERTS]}
        with torch.no_grad(), torch._C._DisableAutocast(), self._gemms.unseen():
            masters = {} if has_updated else find_masters([*sampled.values()], self._optimizers)
            held = holders(sorted(self._optimizers, key=lambda each: id(each) in self._stepped))
            held |= {weight: master.optimizer for weight, master in masters.items()}
            for layer, weights in trained.items():
                copies = [masters[id(each)].tensor for each in weights if id(each) in masters]
                if any(gradient_of(each) is not None for each in (*weights, *copies)):
                    self._with_gradient.add(layer)
                if weights and has_values(weights[0]):
                    look = self._looks[layer] = _look(layer, weights[:_MOST_EXPERTS], masters)
                    is_due = layers[layer] and id(held.get(id(weights[0]), self)) in self._stepped
                    look.lacks_gradient = is_due and layer not in self._with_gradient

    def before_optimizer(self, optimizer: Any) -> None:
        self._has_updated = id(optimizer) not in self._stepped

    def flush(self) -> None:
        for look in self._looks.values():
            self.record.write(look)
        self._looks.clear()

    def detach(self) -> None:
        self._with_gradient.clear()
        self._stepped.clear()
        self._looks.clear()
        self._module_hooks.undo()
        self._has_updated, self._module_hooks = False, Patches()

    def _before_module(self, module: Any, _args: Any) -> None:
        if torch.is_grad_enabled() or in_custom_function():
            self._resting.discard(id(module))


def _quantized(sites: Iterable[Placed]) -> Iterator[Placed]:
    for each in sites:
        layer = each.forward.layer
        if each.call.is_low and layer.kind == LINEAR and layer.owner() is not None:
            yield each


def _look(layer: Layer, weights: list[Any], masters: dict[int, Master]) -> events.Weights:
    first = local(weights[0])
    index = spread(first.shape[0], WEIGHT, 1, first.device)
    values = rows_of(first, index)
    look = events.Weights(layer.id, float(values.norm()), _checksum(values))
    if storage := storage_of(first):
        look.stored = _checksum(getattr(first, storage.row_buffer)[index].float())
    gradient = gradient_of(weights[0])
    if is_readable(gradient) and gradient.shape == first.shape:
        sample = gradient[index].float()
        look.gradient = _checksum(sample) if sample.norm().log().isfinite() else None
    pairs = (_against(weight, masters[id(weight)]) for weight in weights if id(weight) in masters)
    look.astray, look.master_error = max(filter(None, pairs), default=(None, None))
    return look


def _against(weight: Any, master: Master) -> tuple[float, float] | None:
    """The share of values that no rounding of the master gives, and the distance from it."""
    weight, flat = local(weight), local(master.tensor).detach().view(-1)
    width = weight.shape[1]
    first, last = -(-master.start // width), (master.start + len(flat)) // width
    if last <= first:
        return None
    index = spread(last - first, WEIGHT, 1, weight.device)
    whole_rows = flat[first * width - master.start :][: (last - first) * width].view(-1, width)
    exact = whole_rows[index.to(flat.device)].to(weight.device)
    values = rows_of(weight, index + first)
    sizes = values.abs()
    if storage_of(weight):
        relative, of_largest = _GAPS[read_operand(weight).format.element]
    else:
        relative, of_largest = torch.finfo(weight.dtype).eps, 0
    # The smallest values lie on an even grid, which the smallest of all shows.
    least = sizes[sizes > 0].min() if sizes.any() else 0
    gap = relative * torch.maximum(sizes, exact.abs()) + of_largest * sizes.max() + least
    errors = (values - exact).abs()
    return float((errors > gap).float().mean()), float(errors.norm() / exact.norm())


def _checksum(values: Any) -> int:
    bits = values.flatten().view(torch.int32).long()
    return int((bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()) % (1 << 48)
