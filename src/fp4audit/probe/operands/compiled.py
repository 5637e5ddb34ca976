"""One real call of a compiled region: what it was given, and samples of what its GEMMs made."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..numerics.samples import UnseenError, as_matrix, is_readable, spread
from ..patching import After
from .functions import unwrapped
from .programs import Program, listeners
from .tap import Tap

OUTPUT, GRADIENT = "output", "gradient"


class Product(NamedTuple):
    """A sample of a GEMM's result, or of an output or an input's gradient."""

    kind: tuple[Any, ...]  # only those of one kind can be the same
    values: Any


def product_of(result: Any, *kind: Any) -> Product:
    matrix = as_matrix(unwrapped(result))
    rows, columns = (spread(size, seed, 1, matrix.device) for seed, size in enumerate(matrix.shape))
    return Product((*matrix.shape, *kind), matrix[rows[:, None], columns].float())


def ends_of(tensor: Any, *kind: Any) -> list[Product]:
    """The same for what a region returns, which may be no matrix."""
    is_matrix = tensor is not None and tensor.dim() > 1 and is_readable(unwrapped(tensor))
    return [product_of(tensor, *kind)] if is_matrix else []


class RealCall:
    """Calls `done` after its backward pass, when what the region saved has been freed."""

    def __init__(
        self,
        tap: Tap,
        program: Program,
        inputs: Sequence[Any],
        weights: Sequence[int],
        done: Callable[["RealCall"], object],
    ) -> None:
        self.program, self.weights = program, weights  # the places of those that are judged
        self.activations = [
            place
            for place, each in enumerate(inputs)
            if getattr(each, "requires_grad", False) and not isinstance(each, torch.nn.Parameter)
        ]
        # The region may change a buffer. Weights and activations are too large to copy.
        self.inputs = [each.clone() if is_small_state(each) else each for each in inputs]
        self.autocasts = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        self.random_states = [each.get_state() for each in generators()]
        self.products: list[Product] = []
        self.gradients: dict[int, Any] = {}  # by the place of the output
        self.has_gradients = True
        self.obstacle: str | None = None  # why it cannot be run again
        self._tap, self._done = tap, done
        self._versions = _versions(self.inputs)
        self._first_node = torch.autograd._get_sequence_nr()
        self._outputs: dict[int, tuple[int, Any]] = {}
        self._waiting = 0  # autograd nodes; DDP cuts a region into several
        self._begin()

    def returned(self, outputs: Any) -> None:
        """The forward pass is over. `outputs` is no sequence if it raised."""
        self._end()
        if isinstance(outputs, tuple | list):
            self._tap.quietly(self._await_backward, outputs)

    def release(self) -> None:
        self.inputs, self.products, self.gradients = [], [], {}

    def _begin(self, *_: Any) -> None:
        self._outer, listeners.on_gemm = listeners.on_gemm, self._on_gemm
        self._collectives = _count_collectives()

    def _end(self) -> None:
        listeners.on_gemm = self._outer
        if _count_collectives() != self._collectives:
            self.obstacle = "collectives"

    def _on_gemm(self, operands: Any, is_quantized: bool) -> After | None:
        def keep(result: Any) -> None:
            self.products.append(product_of(result, operands.a.shape[-1]))

        return partial(self._tap.quietly, keep) if is_quantized and self.inputs else None

    def _await_backward(self, outputs: Sequence[Any]) -> None:
        tops: list[Any] = []
        for place, output in enumerate(outputs):
            # The compiler returns a base, and makes its views afterwards.
            tensor: Any
            for tensor in (output, getattr(output, "_base", None)):
                if self._is_own(node := getattr(tensor, "grad_fn", None)):
                    view = None if tensor is output else (_layout(tensor), _layout(output))
                    self._outputs[place] = tensor.output_nr, view
                    self.products += ends_of(output, OUTPUT, place)
                    tops.append(node)
                    break
        if len(set(tops)) > 1:
            self.obstacle = "compiled"
        if self.obstacle or not tops:
            self._finish()
            return
        nodes = tops[:1]
        for node in nodes:
            nodes += {x for x, _ in node.next_functions if self._is_own(x)}.difference(nodes)
        self._waiting = len(nodes)
        places = {_edge_of(self.inputs[at]): at for at in (*self.weights, *self.activations)}
        takers = [
            [
                places.get((id(each.variable) if hasattr(each, "variable") else each, number))
                for each, number in node.next_functions
            ]
            for node in nodes
        ]
        uses = Counter(place for own in takers for place in own)
        for node, own in zip(nodes, takers, strict=True):
            whole = [place if uses[place] == 1 else None for place in own]
            after = partial(self._after_node, node is nodes[0], whole)
            node.register_prehook(partial(self._tap.hooks.guarded, self._begin))
            node.register_hook(partial(self._tap.hooks.guarded, after))

    def _is_own(self, node: Any) -> bool:
        is_compiled = node is not None and node.name() == "CompiledFunctionBackward"
        return is_compiled and node._sequence_nr() >= self._first_node

    def _after_node(self, is_top: bool, places: list[int | None], results: Any, given: Any) -> None:
        def keep() -> None:
            if is_top:
                self.gradients = _of_outputs(self._outputs, given)
            for place, result in zip(places, results, strict=True):
                self.products += [] if place is None else ends_of(result, GRADIENT, place)
            self._waiting -= 1
            if not self._waiting:
                self._finish()

        self._end()
        if self.inputs:
            self._tap.quietly(keep)

    def _finish(self) -> None:
        try:
            if _versions(self.inputs) != self._versions:
                self.obstacle = "side-effects"
            self._done(self)
        finally:
            self.release()


def generators() -> list[Any]:
    """Those that a region draws from."""
    on_gpu = torch.cuda.is_initialized()
    of_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else []
    return [torch.default_generator, *of_gpu]


def refuse_graphs() -> None:
    """The compiler's CUDA graphs allow no other tensor in their memory, even as they warm up."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if (
        trees
        and torch.cuda.is_initialized()
        and trees.get_manager(torch.cuda.current_device(), False)
    ):
        raise UnseenError("graphed")


def _of_outputs(outputs: dict[int, tuple[int, Any]], given: Sequence[Any]) -> dict[int, Any]:
    """Share out a node's gradients, so that no part counts twice where outputs overlap."""
    left, found = dict(enumerate(given)), {}
    for place, (number, view) in sorted(outputs.items(), key=lambda x: x[1][1] is not None):
        if (gradient := left.pop(number, None)) is None or view is None:
            found[place] = gradient
            continue
        (size, stride, start), (*part, offset) = view
        left[number] = base = gradient.new_empty_strided(size, stride).copy_(gradient)
        found[place] = base.as_strided(*part, offset - start).clone()
        base.as_strided(*part, offset - start).zero_()
    return found


def _edge_of(tensor: Any) -> tuple[Any, int]:
    return tensor.grad_fn or id(tensor), tensor.output_nr


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def is_small_state(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.requires_grad:
        return False
    return value.dim() < 2 or not isinstance(value, torch.nn.Parameter)


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [x._version for x in inputs if isinstance(x, torch.Tensor) and not x.is_inference()]


def _count_collectives() -> int:
    """Those inside a custom operator count too, which no graph shows."""
    count = 0
    if torch.distributed.is_available():
        for group in list(torch.distributed.distributed_c10d._world.pg_map):
            with suppress(Exception):  # not every backend counts
                count += group._get_sequence_number_for_group()
    return count
