"""Judges the quantized layers that are not TE's: torchao's and hand-written ones."""

import sys
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from .. import events
from ..hooks import Hooks
from ..instruments.gemms import Call, Placed
from ..layers.owners import Layer
from ..layers.weights import local
from ..operands.functions import (
    Edges,
    Gradients,
    Parametrized,
    Weights,
    is_one_product,
    leads_to,
)
from ..operands.tap import Tap
from ..patching import After
from .compiled_layers import CompiledLayers, Keep
from .of_functions import FunctionComparison
from .results import Pass, Results
from .samples import UnseenError

_PASSES = ("fprop", "dgrad", "wgrad")
# A module with several stacks of experts has its products' edges at this function.
_TORCHAO_MODULE = "torchao.prototype.moe_training.tensor"
_GROUPED_PRODUCT = "_quantize_then_scaled_grouped_mm"


class FunctionLayers:
    """Is made before the job runs, and serves each window in which numbers are judged."""

    def __init__(self, results: Results, tap: Tap) -> None:
        self._results, self._tap = results, tap
        self._compiled = CompiledLayers(results, tap, self._follow)
        self._parametrized = Parametrized(tap)
        self._hooks = Hooks(tap.record)
        self._stacks: set[Layer] = set()
        self._latest: Layer | None = None  # the stack whose Fprop has just run
        self._comparisons: dict[Layer, FunctionComparison] = {}
        self._followed: dict[int, Layer] = {}  # by the module's id
        self._is_needed: dict[Pass, bool] = {}  # whether any call had a use for this gradient
        self._is_cut: dict[Layer, bool] = {}  # whether all calls whose input needed one gave none
        self._ran_low: set[Pass] = set()
        self._nodes: dict[Layer, set[int]] = defaultdict(set)  # that ran its backward GEMMs

    def attach(self) -> list[Any]:
        """Take on the wanted passes of such layers, and give the modules for the tap to follow."""
        calls: dict[Layer, dict[str, Call]] = defaultdict(dict)
        for (layer, pass_), call in self._results.wanted.items():
            if call.backend != "te":
                calls[layer][pass_] = call
        self._comparisons = {layer: FunctionComparison(own) for layer, own in calls.items()}
        self._compiled.attach([layer for layer in calls if layer.compiled])
        for layer in (each for each in calls if not each.compiled):
            module = None if layer.suffix else layer.owner()
            if module is None and any(call.groups > 1 for call in calls[layer].values()):
                self._stacks.add(layer)
            elif module is None or not is_one_product(module):
                self._results.give_up([(layer, pass_) for pass_ in calls[layer]], "not-a-product")
            # Even one that cannot be judged may be seen to cut the backward path.
            if module is not None and (is_one_product(module) or not module._modules):
                self._followed[id(module)] = layer
                self._parametrized.follow(module)
                if calls[layer].keys() == {"fprop"}:
                    self._tap.forward_only.add(id(module))
        if self._stacks and (torchao := sys.modules.get(_TORCHAO_MODULE)):
            self._hooks.observe(torchao, _GROUPED_PRODUCT, self._before_stack, optional=True)
            self._hooks.apply()
        return [layer.owner() for layer in self._followed.values()]

    def before_gemm(self, key: Pass, gemm: Placed, operands: Any) -> After | None:
        layer, pass_ = key
        self._latest = layer if layer in self._stacks else None
        if gemm.call.is_low and layer in self._comparisons:
            self._comparisons[layer].calls[pass_] = gemm.call
            self._ran_low.add(key)
            if pass_ != "fprop" and (node := torch._C._current_autograd_node()) is not None:
                self._nodes[layer].add(node._sequence_nr())
        if pass_ == "fprop" and (self._latest or self._followed.get(id(layer.owner())) is layer):
            return partial(self._tap.quietly, self._comparisons[layer].keep_product, operands)
        return None

    def after_module(self, module: Any, x: Any, y: Any) -> None:
        weights = self._parametrized.take(module)
        self._follow(self._followed[id(module)], weights, x, y, None, self._keep)

    def flush(self) -> None:
        unused = [key for key, is_needed in self._is_needed.items() if not is_needed]
        self._results.give_up(unused, "discarded")
        for layer in (layer for layer, is_cut in self._is_cut.items() if is_cut):
            self._results.wanted.pop((layer, "dgrad"), None)
            self._tap.record.write(events.Numbers(layer.id, "dgrad", unjudged=events.CUT))
        self._is_cut.clear()
        for layer, comparison in self._comparisons.items():
            # A call that went round the hooks, as by keyword, shows only in its backward pass.
            keys = [(layer, pass_) for pass_ in comparison.calls]
            if 0 < (known := max(map(self._results.calls, keys))) < len(self._nodes[layer]):
                self._results.miss(keys, "bypassed", len(self._nodes[layer]) - known)
        self._compiled.flush()
        for layer, comparison in self._comparisons.items():
            for key in {(layer, pass_) for pass_ in comparison.calls} - self._ran_low:
                self._results.drop(key)  # it is no longer quantized

    def detach(self) -> None:
        self._compiled.detach()
        self._parametrized.clear()
        self._hooks.undo()
        self._hooks, self._latest = Hooks(self._tap.record), None
        self._comparisons, self._followed, self._is_needed, self._is_cut = {}, {}, {}, {}
        for each in (self._stacks, self._ran_low, self._nodes):
            each.clear()

    def _before_stack(self, x: Any, weight: Any, *_: Any, **options: Any) -> After:
        def after(y: Any) -> None:
            if self._latest and isinstance(y, torch.Tensor) and torch.is_grad_enabled():
                weights = Weights(weight, None)
                self._tap.quietly(self._follow, self._latest, weights, x, y, None, self._keep)

        self._latest = None
        return after if options.get("bias") is None else lambda _: None

    def _keep(self, key: Pass, figures: Any, *_: Any) -> None:
        self._results.add(key, *figures)
        self._results.see(key)

    def _follow(
        self, layer: Layer, weights: Weights, x: Any, y: Any, gemm: Any, keep: Keep
    ) -> None:
        """Judge one call, and in time its backward pass. `gemm` is its Fprop, if not yet kept."""
        comparison, results = self._comparisons[layer], self._results
        keys = [(layer, pass_) for pass_ in _PASSES if (layer, pass_) in results.wanted]
        takes_gradient = getattr(x, "requires_grad", False) and x.dim() > 0
        if is_cut := takes_gradient and not leads_to(y, x):
            if local(x).shape[-1] in (layer.in_features, layer.out_features):
                self._is_cut.setdefault(layer, True)
            x = x.detach()
        if not keys:
            return
        try:
            if gemm:
                comparison.keep_product(*gemm)
            edges, parts = Edges(weights, x, y), comparison.parts(x, weights.weight)
        except UnseenError as reason:
            results.miss(keys, str(reason))
            return

        def backward(gradients: Gradients) -> None:
            # A later layer may have cut the path, or the window may have closed.
            if gradients.output is None or self._comparisons.get(layer) is not comparison:
                return
            if needs["dgrad"] and gradients.input is not None:
                self._is_cut[layer] = False
            elif needs["dgrad"]:
                self._is_cut.setdefault(layer, True)
            for pass_, result in (("wgrad", gradients.weight), ("dgrad", gradients.input)):
                if needs[pass_] and parts and (result is not None or pass_ == "wgrad"):
                    judge(
                        pass_, partial(comparison.backward, pass_, parts, gradients), result, node
                    )
            parts.clear()

        def judge(pass_: str, measure: Any, result: Any, node: int | None = None) -> None:
            results.attempt((layer, pass_), lambda: keep((layer, pass_), measure(), result, node))

        needs, node = edges.needs, edges.number
        for pass_, is_needed in needs.items():
            was_needed = self._is_needed.get((layer, pass_), False)
            self._is_needed[layer, pass_] = is_needed or was_needed or (is_cut and pass_ == "dgrad")
        judge("fprop", partial(comparison.fprop, parts, edges, y), y)
        edges.on_backward(self._tap, backward)
