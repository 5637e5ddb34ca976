"""Runs a compiled region's call once more, uncompiled, and leaves no trace in the job."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..operands.compiled import (
    GRADIENT,
    OUTPUT,
    Product,
    RealCall,
    ends_of,
    generators,
    is_small_state,
    product_of,
)
from ..operands.programs import listeners
from ..operands.tap import Tap
from ..patching import After
from .samples import UnseenError, is_readable

_COLLECTIVE = re.compile("c10d|dtensor|fsdp|symm_mem|nvshmem|deep_?ep|all_to_all|a2a")
# A few times the roundings to BF16 that a compiler may leave out.
_NUDGE = 0.01


class Replay:
    """`nudge` seeds noise on each GEMM's result, which shows how far rounding carries."""

    def __init__(self, tap: Tap, call: RealCall, *, nudge: int | None = None) -> None:
        self.products: list[Product] = []
        self.nodes: list[Any] = []  # the number of the autograd node that ran each, or None
        self.latest: tuple[Any, Any] | None = None  # a forward GEMM's operands and result
        self.is_random = False
        self._tap, self._call, self._nudge = tap, call, nudge
        self._is_backward = False

    def run(self, enter: Callable[[dict[int, int], list[Any]], After | None]) -> None:
        """`enter` is as for a `Program`, but first gets the place of each input by its id."""
        call = self._call
        inputs = list(map(_stand_in, call.inputs))
        places = {id(each): place for place, each in enumerate(inputs)}
        for place, leaf in enumerate(inputs):
            if getattr(leaf, "requires_grad", False) and not call.has_gradients:
                leaf.requires_grad_(False)
            elif getattr(leaf, "requires_grad", False):
                leaf.register_post_accumulate_grad_hook(partial(self._take_gradient, place))
        with self._isolated():
            with ExitStack() as stack:
                for device, dtype in call.autocasts.items():
                    stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
                outputs = call.program.run(inputs, partial(enter, places))
            self.latest, self._is_backward = None, True
            for place in call.gradients:
                self._tap.quietly(self._add_end, outputs[place], OUTPUT, place)
            # As in compiled code, an output that got no gradient has one of zeros.
            pairs = [
                (outputs[place], torch.zeros_like(outputs[place]) if given is None else given)
                for place, given in call.gradients.items()
                if outputs[place].requires_grad
            ]
            if pairs:
                # Not through torch.autograd, where the probe would take it for the job's.
                torch.autograd.graph._engine_run_backward(
                    *zip(*pairs, strict=True), False, False, (), True, True
                )

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """It draws the numbers that the real call drew, unless the compiler makes its own."""
        first, states = self._call.random_states, [each.get_state() for each in generators()]
        _rewind(first)
        outer, listeners.on_gemm = listeners.on_gemm, self._on_gemm
        try:
            with (
                torch.enable_grad(),
                torch.compiler.set_stance("force_eager"),
                _Confined(self._call.inputs),
            ):
                yield
        finally:
            listeners.on_gemm, self.latest = outer, None
            self.is_random = _rewind(first)
            _rewind(states)

    def _on_gemm(self, operands: Any, is_quantized: bool) -> After | None:
        def keep(result: Any) -> None:
            if self._nudge is not None and is_readable(result) and result.dtype.itemsize > 1:
                seed = self._nudge << 16 | len(self.products)
                generator = torch.Generator(result.device).manual_seed(seed)
                noise = torch.empty_like(result).normal_(0, _NUDGE, generator=generator)
                result.data.addcmul_(result, noise)
            if is_quantized:
                node = torch._C._current_autograd_node() if self._is_backward else None
                self._add(product_of(result, operands.a.shape[-1]), node and node._sequence_nr())
                self.latest = None if self._is_backward else (operands, result)

        if is_quantized or (self._nudge is not None and operands.a.is_floating_point()):
            return partial(self._tap.quietly, keep)
        return None

    def _take_gradient(self, place: int, leaf: Any) -> None:
        gradient, leaf.grad = leaf.grad, None
        if place in self._call.weights or place in self._call.activations:
            self._tap.quietly(self._add_end, gradient, GRADIENT, place)

    def _add_end(self, tensor: Any, *kind: Any) -> None:
        for product in ends_of(tensor, *kind):
            self._add(product, -1)

    def _add(self, product: Product, node: int | None) -> None:
        self.products.append(product)
        self.nodes.append(node)


class _Confined(TorchDispatchMode):  # type: ignore[misc]
    """Stops what would reach other ranks or the job's own tensors."""

    supports_higher_order_operators = True

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self._held = _storages(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema := getattr(func, "_schema", None):
            if any(hasattr(each, "__tensor_flatten__") for each in types):
                return NotImplemented  # a subclass first turns it into plain operators
            if _COLLECTIVE.search(schema.name):
                raise UnseenError("collectives")
            if schema.is_mutable:
                given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
                written = [x.name for x in schema.arguments if x.is_write]
                if not self._held.isdisjoint(_storages([given.get(name) for name in written])):
                    raise UnseenError("side-effects")
            elif not schema.returns and func.namespace not in ("aten", "profiler", "streams"):
                return None  # it is there for an effect, such as a line in a log
        return func(*args, **kwargs)


@contextmanager
def cleared_up() -> Iterator[None]:
    """Free at once what replays leave. Dynamo's autograd.Functions hold tensors in cycles."""
    was_enabled = gc.isenabled()
    gc.disable()  # so that all of it stays in the youngest generation
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()
        # NCCL and cuBLAS cannot take memory back from torch's cache.
        if torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < 2 << 30:
            torch.cuda.empty_cache()


def _rewind(states: list[Any]) -> bool:
    """Give the generators these states, and say whether any had another."""
    pairs = zip(generators(), states, strict=False)
    moved = [(each, state) for each, state in pairs if not torch.equal(each.get_state(), state)]
    for generator, state in moved:
        generator.set_state(state)
    return bool(moved)


def _stand_in(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if not isinstance(value, torch.Tensor):
        # A mesh or a group is harmless, as collectives are stopped. Other objects have a state.
        if type(value).__name__ in ("DeviceMesh", "ProcessGroup"):
            return value
        raise UnseenError("side-effects")
    if is_small_state(value):
        return value.clone()
    if type(value) is torch.nn.Parameter and value.numel() and not is_readable(value):
        raise UnseenError("hidden")
    return value.detach().requires_grad_(value.requires_grad)


def _storages(values: list[Any]) -> set[int]:
    found = set()
    for each in tree_leaves(values):
        if hasattr(each, "__tensor_flatten__"):
            found |= _storages([getattr(each, name) for name in each.__tensor_flatten__()[0]])
        elif is_readable(each):
            found.add(each.untyped_storage().data_ptr())
    return found
