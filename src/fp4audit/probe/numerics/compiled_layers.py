"""Judges the layers of compiled regions, whose edges the compiler has fused away.

Each call of a region is run again uncompiled, and there its layers are judged as any others.
The real GEMMs' results are then held against that run's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from ..layers.owners import Layer
from ..layers.tape import in_custom_function
from ..operands.compiled import GRADIENT, OUTPUT, RealCall, refuse_graphs
from ..operands.functions import Weights, is_one_product, unwrapped
from ..operands.programs import Program, listeners
from ..operands.tap import Tap
from ..patching import After
from .comparison import Figures
from .memory import spare_bytes
from .pairing import distances, source_of
from .replay import Replay, cleared_up
from .results import Pass, Results
from .samples import UnseenError

# Takes a pass's figures, the tensor that they are of, and the number of its autograd node.
Keep = Callable[[Pass, list[Figures], Any, int | None], None]
# Judges a call of a layer: its weights, input and output, and its Fprop's operands and result.
Follow = Callable[[Layer, Weights, Any, Any, tuple[Any, Any] | None, Keep], None]
# Where rounding alone moves a result this far, no fault could be told from it.
_MOST_NOISE = 0.35
# Beyond doubt: so many times what rounding or the recipe does, and this much more.
_SURE_RATIO, _SURE_SLACK = 3.0, 0.05
_USUAL_RATIO = 1.6  # two independent roundings differ by 1.4 times the error of one
_SUSPECT_RATIO = 2.0  # from which `wrong-result` fires by default
_LEAST_ERROR = 1e-3
_LEAST_NOISE = 0.04  # of a product in E4M3
_MOST_DRAWS = 16


@dataclass
class _Look:
    """A layer's pass in a replay."""

    key: Pass
    figures: list[Figures]
    weight: int  # its place among the region's inputs
    gemm: int | None  # and among the replay's products
    is_rescaled: bool


class CompiledLayers:
    def __init__(self, results: Results, tap: Tap, follow: Follow) -> None:
        self._results, self._tap, self._follow = results, tap, follow
        self._layers: list[Layer] = []
        self._members: dict[Any, list[Layer]] = {}  # by module
        self._calls: WeakSet[RealCall] = WeakSet()
        self._figures: dict[Pass, list[Figures]] = {}
        self._worst: dict[Pass, tuple[float, float, float]] = {}  # ratio, error and noise
        self._room = 0.0

    def attach(self, layers: list[Layer]) -> None:
        self._layers = layers
        for layer in layers:
            for module in _members_of(layer):
                self._members.setdefault(module, []).append(layer)
        if self._members:
            self._room = spare_bytes() / 2
            listeners.on_call = self._before_call

    def flush(self) -> None:
        """Of a pass's calls only one reaches the audit, so each carries the worst distance."""
        for key, calls in self._figures.items():
            for figures in calls if key in self._worst else ():
                pair = map(figures["error"].new_tensor, self._worst[key][1:])
                figures.update(zip(("compiled_error", "compiled_noise"), pair, strict=True))
            self._results.add(key, *calls)
        self._results.give_up(self._keys(self._layers), "compiled")
        self._figures.clear()

    def detach(self) -> None:
        listeners.on_call = listeners.on_gemm = None
        for call in self._calls:
            call.release()
        self._calls.clear()
        self._layers, self._members, self._worst, self._figures = [], {}, {}, {}

    def _keys(self, layers: Sequence[Layer]) -> list[Pass]:
        own = set(layers)
        return [key for key in self._results.wanted if key[0] in own]

    def _before_call(self, program: Program, inputs: Sequence[Any]) -> After | None:
        """As elsewhere, layers that train are judged only in calls with gradients on."""
        if not (has_gradients := torch.is_grad_enabled()) and in_custom_function():
            return None
        after: After | None = self._tap.quietly(self._on_call, program, inputs, has_gradients)
        return after

    def _on_call(
        self, program: Program, inputs: Sequence[Any], has_gradients: bool
    ) -> After | None:
        # One graph serves many blocks, so only the weights that it is given tell the layers.
        places, modules = {id(each): place for place, each in enumerate(inputs)}, {}
        for module in self._members:
            if (place := places.get(id(_parameter(module, "weight")))) is not None:
                modules[place] = module, places.get(id(_parameter(module, "bias")))
        keys = self._keys([x for module, _ in modules.values() for x in self._members[module]])
        if not keys or not (has_gradients or all(pass_ == "fprop" for _, pass_ in keys)):
            return None
        try:
            refuse_graphs()
            if sum(_held_bytes(x.inputs) for x in self._calls) + _held_bytes(inputs) > self._room:
                raise UnseenError("memory")
        except UnseenError as reason:
            # A recomputation may repeat a call that is judged.
            self._results.miss(keys, str(reason), int(torch._C._current_autograd_node() is None))
            return None
        call = RealCall(self._tap, program, inputs, list(modules), partial(self._judge, modules))
        call.has_gradients = has_gradients
        self._calls.add(call)
        return call.returned

    def _judge(self, modules: dict[int, Any], call: RealCall) -> None:
        reason = call.obstacle
        with cleared_up():
            try:
                if reason is None:
                    self._compare(modules, call)
            except UnseenError as unseen:
                reason = str(unseen)
            except torch.cuda.OutOfMemoryError:
                reason = "memory"
            except Exception as error:
                self._tap.record.note("A compiled region could not be run uncompiled", error)
                reason = "compiled"
        if reason:
            layers = [x for module, _ in modules.values() for x in self._members[module]]
            self._results.miss(self._keys(layers), reason)

    def _compare(self, modules: dict[int, Any], call: RealCall) -> None:
        replay = Replay(self._tap, call)
        looks: list[_Look] = []
        replay.run(partial(self._enter, modules, replay, looks))
        rescaled = {look.gemm for look in looks if look.is_rescaled}
        errors = distances(replay.products, call.products, rescaled)
        looks.sort(key=lambda look: look.gemm or 0)
        last, has_departed = {look.key[1]: look.gemm for look in looks}, False
        places = [errors.keys() & [x.gemm, *_ends_of(x, last, replay, call)] for x in looks]
        # No draw would explain the masks that a compiler draws for itself.
        to_explain = {} if replay.is_random else {at: errors[at] for own in places for at in own}
        noises = self._noises(call, replay, rescaled, to_explain)
        for look, own in zip(looks, places, strict=True):
            recipes = (float(each["recipe_error"].nan_to_num()) for each in look.figures)
            recipe = max(_LEAST_ERROR, *recipes)
            found = [(errors[at], noises.get(at, 0.0)) for at in own]
            scored = [(error / max(noise, recipe), error, noise) for error, noise in found]
            worst = ratio, error, noise = max(scored, default=(0.0, 0.0, 0.0))
            if look.gemm not in errors:
                self._doubt(look, "compiled")
            elif replay.is_random and ratio > _USUAL_RATIO:
                self._doubt(look, "random")
            elif has_departed and ratio > _USUAL_RATIO:
                self._doubt(look, "downstream")
            elif _is_too_sensitive(error, noise, recipe):
                self._doubt(look, "sensitive")
            else:
                self._figures.setdefault(look.key, []).extend(look.figures)
                self._results.see(look.key)
                self._worst[look.key] = max(worst, self._worst.get(look.key, worst))
                has_departed |= look.key[1] != "wgrad" and _is_surely_off(error, max(noise, recipe))

    def _noises(
        self, call: RealCall, replay: Replay, rescaled: set[int | None], errors: dict[int, float]
    ) -> dict[int, float]:
        """How far rounding carries to each result.

        Behind a sharp softmax that differs severalfold from one draw to the next, so the worst of
        further draws counts while any error is unexplained.
        """
        noises: dict[int, float] = {}
        for draw in range(_MOST_DRAWS):
            (nudged := Replay(self._tap, call, nudge=draw)).run(lambda *_: None)
            for at, noise in distances(replay.products, nudged.products, rescaled).items():
                noises[at] = max(noise, noises.get(at, 0.0))
            if all(
                error <= _USUAL_RATIO * max(noises.get(at, 0.0), _LEAST_NOISE)
                for at, error in errors.items()
            ):
                break
        return noises

    def _doubt(self, look: _Look, reason: str) -> None:
        """The compiled result is not vouched for. But code that is wrong uncompiled is wrong."""
        self._results.miss([look.key], reason)
        for each in look.figures:
            error = float(each["error"] - each.get("drift", 0.0))
            if _is_surely_off(error, float(each["recipe_error"])):
                self._figures.setdefault(look.key, []).append(each)

    def _enter(
        self,
        modules: dict[int, Any],
        replay: Replay,
        looks: list[_Look],
        places: dict[int, int],
        inputs: list[Any],
    ) -> After | None:
        given = {places.get(id(each), -1): each for each in inputs}
        if len(own := given.keys() & modules.keys()) != 1:
            return None
        (place,), first, replay.latest = own, len(replay.products), None
        module, bias = modules[place]
        weights = Weights(given[place], given.get(bias))

        def keep(key: Pass, figures: list[Figures], result: Any, node: int | None) -> None:
            gemms = [at for at in range(first, len(replay.nodes)) if replay.nodes[at] == node]
            source = source_of(unwrapped(result), replay.products, gemms)
            looks.append(_Look(key, figures, place, *source))

        def leave(outputs: list[Any]) -> None:
            latest, replay.latest = replay.latest, None
            if latest and (edges := _edges(weights.weight, inputs, outputs)):
                # The region itself may run a teacher under no_grad, which cuts no path.
                x, y = edges if torch.is_grad_enabled() else (edges[0].detach(), edges[1])
                for layer in self._members[module]:
                    self._tap.quietly(self._follow, layer, weights, x, y, latest, keep)

        return leave


def _parameter(module: Any, name: str) -> Any:
    # A scripted module's parameters are no dict.
    return dict(module._parameters.items()).get(name)


def _members_of(layer: Layer) -> list[Any]:
    """The modules that a layer stands for."""
    if (owner := layer.owner()) is None or (layer.suffix and not layer.coarse):
        return []
    modules = filter(is_one_product, owner.modules() if layer.coarse else [owner])
    sizes = layer.out_features, layer.in_features
    return [
        module
        for module in modules
        if (weight := _parameter(module, "weight")) is not None
        and (not layer.coarse or tuple(weight.shape[-2:]) == sizes)
    ]


def _ends_of(look: _Look, last: dict[str, Any], replay: Replay, call: RealCall) -> list[int]:
    """The region's results that a pass answers for, since no later GEMM reads them."""
    if (pass_ := look.key[1]) == "wgrad":
        ends = {(GRADIENT, look.weight)}
    elif look.gemm != last[pass_]:
        ends = set()
    elif pass_ == "dgrad":
        ends = {(GRADIENT, place) for place in call.activations}
    else:
        ends = {(OUTPUT, place) for place in call.gradients}
    return [at for at, product in enumerate(replay.products) if product.kind[2:] in ends]


def _edges(weight: Any, inputs: list[Any], outputs: list[Any]) -> tuple[Any, Any] | None:
    """A layer's input and output, among all that its nodes take and give."""
    xs, ys = (
        [x for x in each if isinstance(x, torch.Tensor) and x is not weight and x.dim() > 1]
        for each in (inputs, reversed(outputs))
    )
    pairs = (
        (x, y)
        for y in ys
        for x in xs
        if sorted((x.shape[-1], y.shape[-1])) == sorted(weight.shape[-2:])
        and x.shape[:-1].numel() == y.shape[:-1].numel()
    )
    return max(pairs, key=lambda pair: pair[0].requires_grad, default=None)


def _is_too_sensitive(error: float, noise: float, recipe: float) -> bool:
    """Where a region amplifies rounding, a large distance may be a fault's or its own."""
    large = max(_MOST_NOISE, _SURE_RATIO * recipe)
    is_amplified = noise > _USUAL_RATIO * max(recipe, _LEAST_NOISE)
    is_suspect = error > min(_SUSPECT_RATIO * noise, large) and not _is_surely_off(error, noise)
    return (is_amplified and is_suspect) or min(error, noise) > large


def _is_surely_off(error: float, usual: float) -> bool:
    return math.isfinite(usual) and not error <= _SURE_RATIO * usual + _SURE_SLACK


def _held_bytes(inputs: Sequence[Any]) -> int:
    tensors = (x for x in inputs if isinstance(x, torch.Tensor))
    return sum(
        x.numel() * x.element_size() for x in tensors if not isinstance(x, torch.nn.Parameter)
    )
