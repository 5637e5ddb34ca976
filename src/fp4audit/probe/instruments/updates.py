"""Looks whether the weights of quantized layers move, and which optimizer holds them."""

import statistics
import weakref
from typing import Any, NamedTuple

import torch

from .. import events
from ..boundaries import is_capturing
from ..instrument import Instrument, Step, Window
from ..layers.owners import Layer, Layers
from ..layers.shards import parts_of
from ..layers.weights import local
from ..numerics.samples import is_readable
from ..record import Record
from .gradients import states_of

_VALUES = 16384
_MOST_COPIES = 8
# Where a tensor subclass keeps its values.
_PAYLOADS = ("_data", "_rowwise_data", "_tensor")
# These round each update to nearest, unless they are told to keep master weights.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformer_engine.", "apex.")


class _Earlier(NamedTuple):
    values: Any  # a sample of a layer's weights
    copies: list[tuple[Any, Any]]  # the largest masters, each with its sample of the same step


class Updates(Instrument):
    """Compares the end of warm-up with the end of the run, where no step is timed.

    With a `span`, it instead compares each window with one at least so many steps before.
    """

    def __init__(
        self, record: Record, layers: Layers, optimizers: "weakref.WeakSet[Any]", span: int = 0
    ) -> None:
        super().__init__(record)
        self._span, self._due, self._step = span, 0, 0
        self._layers, self._optimizers = layers, optimizers
        self._earlier: dict[Layer, _Earlier] = {}
        self._lent: list[Any] = []
        self._rates: list[float] = []
        self._rates_of_copies: list[float] = []
        self._gradients: dict[int, str] = {}  # the state of each layer's, in the last step
        self._is_inspecting = False
        self.may_have_stopped: list[Layer] = []
        self._still: set[Layer] = set()

    def attach(self, window: Window, step: Step) -> None:
        self._is_inspecting = window.phase == events.INSPECTED and step.number >= self._due

    def before_update(self, step: Step, optimizer: Any) -> None:
        self._step = step.number
        # ZeRO 3 lends its master weights to the optimizer inside it only while that steps.
        self._lent = [*map(weakref.ref, getattr(optimizer, "fp32_partitioned_groups_flat", ()))]
        if self._is_inspecting:
            waiting = [x for x in self._layers.linear() if self._gradients.get(x.id) != "alive"]
            self._gradients |= states_of(waiting)
        if step.ends_warmup and not self._earlier:
            self._remember(self._layers.linear())

    def before_optimizer(self, optimizer: Any) -> None:
        if (
            self._is_inspecting
            and isinstance(optimizer, torch.optim.Optimizer)
            and not is_capturing()
        ):
            trained = {
                id(x)
                for x in self._held_apart()
                if getattr(x, "decoupled_grad", x.grad) is not None
            }
            for group in optimizer.param_groups:
                self._rates.append(_rate(group))
                if not trained.isdisjoint(map(id, group["params"])):
                    self._rates_of_copies.append(_rate(group))

    def detach(self) -> None:
        if self._rates:
            stuck = self._write_updates()
            if self._span:
                # A layer that is frozen now may have thawed only just before the next window.
                training = [x for x in self._layers.linear() if x.id in self._gradients]
                if self._due:  # one that has thawed since the last may never move
                    self.may_have_stopped += (x for x in training if x not in self._earlier)
                self._remember(training)
                # Masters may take many windows to move so far that their weights must follow.
                self._earlier |= stuck
        self._rates, self._rates_of_copies, self._gradients = [], [], {}

    def finds_newly_still(self, step: Step) -> bool:
        """Asked before each step. Weights that had moved by a window may have stopped long before.

        Those that are copied from a master show that only once another whole step has passed.
        """
        if not self.may_have_stopped or step.number <= self._due - self._span + 1:
            return False
        layers, self.may_have_stopped = self.may_have_stopped, []
        earlier, self._still = self._still, self._still.difference(layers)
        self._still |= {each for each in layers if self._changed_share(each) == 0}
        return not self._still <= earlier

    def _changed_share(self, layer: Layer) -> float | None:
        if layer not in self._earlier or layer.owner() is None:
            return None
        first, last = self._earlier[layer].values, _sample([x.values for x in parts_of(layer)])
        if first is None or last is None or first.shape != last.shape:
            return None
        return float((first != last).float().mean())

    def _remember(self, layers: list[Layer]) -> None:
        held = [*self._held_apart(), *(x for each in self._lent if (x := each()) is not None)]
        largest = sorted(held, key=lambda copy: -copy.numel())[:_MOST_COPIES]
        copies = [(weakref.ref(copy), _sample([copy])) for copy in largest]
        self._earlier = {
            layer: _Earlier(_sample([x.values for x in parts_of(layer)]), copies)
            for layer in layers
        }
        self._due = self._step + self._span

    def _write_updates(self) -> dict[Layer, _Earlier]:
        """Gives those whose weights are as before, though their masters have a learning rate."""
        holders = {
            id(p): (o, g) for o in self._optimizers for g in o.param_groups for p in g["params"]
        }
        rate, stuck = min(self._rates_of_copies, default=max(self._rates)), {}
        distinct = {id(each.copies): each.copies for each in self._earlier.values()}
        moved = {key: _movement(copies) for key, copies in distinct.items()}
        for layer, earlier in self._earlier.items():
            is_trained = self._gradients.get(layer.id) == "alive"
            if not is_trained or (changed := self._changed_share(layer)) is None:
                continue
            if held := holders.get(id(weight := parts_of(layer)[0].parameter)):
                holder = "rounding" if _rounds(held[0], weight) else "optimizer"
                update = events.Update(layer.id, changed, holder, _rate(held[1]))
            else:
                holder = "copy" if self._rates_of_copies else "none"
                update = events.Update(layer.id, changed, holder, rate, moved[id(earlier.copies)])
                if changed:
                    self.may_have_stopped.append(layer)
                elif rate:
                    stuck[layer] = earlier
            self.record.write(update)
        return stuck

    def _held_apart(self) -> list[Any]:
        """What optimizers hold that is no model's: master weights, or those of replaced layers."""
        owners = (x.owner() for x in self._layers.all)
        # A compiled module raises if it is asked for its truth.
        modules = [*self._layers.roots(), *(each for each in owners if each is not None)]
        own = {id(weight) for module in modules for weight in module.parameters()}
        held = (p for o in self._optimizers for group in o.param_groups for p in group["params"])
        return [weight for weight in held if id(weight) not in own]


def _movement(copies: list[tuple[Any, Any]]) -> float | None:
    pairs = ((first, _sample([copy()])) for copy, first in copies if copy() is not None)
    moved = [
        float((last.float() - first.float()).norm() / first.float().norm())
        for first, last in pairs
        if first is not None and last is not None and first.any()
    ]
    return statistics.median(moved) if moved else None


def _rate(group: dict[str, Any]) -> float:
    return float(group.get("lr") or 0)


def _rounds(optimizer: Any, weight: Any) -> bool:
    """Whether it writes each update straight into a weight of 8 bits or fewer."""
    is_plain = type(optimizer).__module__.startswith(_PLAIN_OPTIMIZERS)
    has_masters = getattr(optimizer, "master_weights", False)
    return is_plain and not has_masters and _payload(weight).element_size() == 1


def _payload(weight: Any) -> Any:
    weight = local(weight)
    inner = (getattr(weight, name, None) for name in _PAYLOADS)
    return next((each for each in inner if isinstance(each, torch.Tensor)), weight)


def _sample(weights: list[Any]) -> Any:
    """Values from all of a layer's experts, since some may get no tokens."""
    payloads = [each.detach() for each in map(_payload, weights) if is_readable(each)]
    flat = [each.view(-1) for each in payloads if each.is_contiguous()]
    # An odd stride meets every column.
    parts = [each[:: each.numel() * len(flat) // _VALUES | 1] for each in flat]
    return torch.cat(parts).cpu() if parts else None
