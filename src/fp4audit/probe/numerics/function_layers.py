"""Judges the quantized layers that are not TE's: torchao's and hand-written ones."""

from collections import defaultdict
from functools import partial
from typing import Any

from ..instruments.gemms import Call, Placed
from ..layers.owners import Layer
from ..operands.functions import Edges, Gradients, is_linear
from ..operands.tap import Tap
from ..patching import After
from .of_functions import FunctionComparison
from .results import Pass, Results
from .samples import UnseenError

_PASSES = ("fprop", "dgrad", "wgrad")


class FunctionLayers:
    """Is made before the job runs, and serves each window in which numbers are judged."""

    def __init__(self, results: Results, tap: Tap) -> None:
        self._results, self._tap = results, tap
        self._followed: dict[int, tuple[Layer, FunctionComparison]] = {}  # by the module's id
        self._is_needed: dict[Pass, bool] = {}  # whether any call had a use for this gradient

    def attach(self) -> list[Any]:
        """Take on the wanted passes of such layers, and give the modules for the tap to follow."""
        calls: dict[Layer, dict[str, Call]] = defaultdict(dict)
        for (layer, pass_), call in self._results.wanted.items():
            if call.backend != "te":
                calls[layer][pass_] = call
        for layer, own in calls.items():
            if layer.compiled or layer.suffix or not is_linear(layer.owner()):
                reason = "compiled" if layer.compiled else "not-a-product"
                self._results.give_up([(layer, pass_) for pass_ in own], reason)
            else:
                self._followed[id(layer.owner())] = layer, FunctionComparison(own)
        return [layer.owner() for layer, _ in self._followed.values()]

    def before_gemm(self, key: Pass, gemm: Placed, operands: Any) -> After | None:
        if key[1] == "fprop" and (followed := self._followed.get(id(key[0].owner()))):
            return partial(self._tap.quietly, followed[1].keep_product, operands)
        return None

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        (layer, comparison), results = self._followed[id(module)], self._results
        if not (keys := [(layer, pass_) for pass_ in _PASSES if (layer, pass_) in results.wanted]):
            return
        try:
            edges, samples = Edges(module, x, y), comparison.samples(x, module.weight)
        except UnseenError as reason:
            results.give_up(keys, str(reason))
            return

        def backward(gradients: Gradients) -> None:
            for pass_, other in zip(("wgrad", "dgrad"), samples, strict=False):
                if needs[pass_]:
                    measure = partial(comparison.backward, pass_, other, gradients)
                    results.judge((layer, pass_), measure)
            samples.clear()

        (inputs, weight), needs = samples, edges.needs
        for pass_, is_needed in needs.items():
            self._is_needed[layer, pass_] = is_needed or self._is_needed.get((layer, pass_), False)
        results.judge((layer, "fprop"), partial(comparison.fprop, inputs, weight, edges, y))
        edges.on_backward(self._tap, backward)

    def flush(self) -> None:
        unused = [key for key, is_needed in self._is_needed.items() if not is_needed]
        self._results.give_up(unused, "discarded")

    def detach(self) -> None:
        self._followed.clear()
        self._is_needed.clear()
