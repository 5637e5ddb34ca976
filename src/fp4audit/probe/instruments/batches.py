"""A digest of what a step's model was called with, which tells whether two runs saw the same data.

The arguments are read off the stack, since module hooks would undo torch.compile.
"""

import array
import hashlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from traceback import walk_stack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..boundaries import is_capturing
from ..layers.callers import called_from
from ..layers.weights import local
from ..numerics.samples import is_readable

_MOST_VALUES = 1 << 16
_DIGEST_BYTES = 4


class Batches:
    """One step's calls of the first outermost module that is given tensors."""

    def __init__(self) -> None:
        self._model: weakref.ref[Any] | None = None
        self._latest: list[weakref.ref[Any]] = []
        self._versions: list[int] = []
        # One for each argument, so that it does not matter how a batch is cut into microbatches.
        self._hashes: dict[int, Any] = defaultdict(hashlib.sha256)
        self._is_hidden = False

    def look(self, *_: Any, **__: Any) -> None:
        """Take in the running call, unless that has been done."""
        if self._is_hidden or torch._C._current_autograd_node() is not None:
            return
        try:
            # Selective checkpointing counts the operators that it sees.
            with torch._C._DisableTorchDispatch():
                self._take_in()
        except RuntimeError:  # such as a nested tensor's
            self._is_hidden = True

    def _take_in(self) -> None:
        model, tensors = _outermost_call()
        is_other = self._model is not None and self._model() is not model
        if is_other or not tensors or self._is_latest(tensors):
            return
        if called_from("make_graphed_callables"):
            return
        self._model = weakref.ref(model)
        self._latest = list(map(weakref.ref, tensors))
        self._versions = [each._version for each in tensors]
        # What weights have made differs with the precision, and hides the data behind it.
        self._is_hidden = is_capturing() or any(each.grad_fn is not None for each in tensors)
        if not self._is_hidden:
            for position, tensor in enumerate(tensors):
                self._hashes[position].update(_bytes_of(tensor))

    def digest(self, modules: Iterable[Any]) -> str | None:
        """None where the data was not seen. The masks of dropout in `modules` count as data."""
        if self._is_hidden or not self._hashes:
            return None
        parts = b"".join(sorted(each.digest() for each in self._hashes.values()))
        if any(map(_drops_out, modules)):
            generator = torch.cuda if torch.cuda.is_initialized() else torch
            parts += bytes(generator.get_rng_state().tolist())
        return hashlib.blake2s(parts, digest_size=_DIGEST_BYTES).hexdigest()

    def _is_latest(self, tensors: list[Any]) -> bool:
        is_same = [id(each()) for each in self._latest] == list(map(id, tensors))
        return is_same and self._versions == [each._version for each in tensors]


def _outermost_call() -> tuple[Any, list[Any]]:
    frames = [
        f for f, _ in walk_stack(sys._getframe(1)) if f.f_code.co_name == "_wrapped_call_impl"
    ]
    call = frames[-1].f_locals if frames else {}
    # A graph module is what the compiler made of a part of some model.
    if isinstance(call.get("self"), torch.fx.GraphModule):
        return None, []
    given = map(local, tree_leaves((call.get("args"), call.get("kwargs"))))
    # Masks are large, and follow from the rest.
    kept = [x for x in given if is_readable(x) and x.dtype != torch.bool and not x.is_complex()]
    return call.get("self"), kept


def _bytes_of(tensor: Any) -> bytes:
    values = tensor.detach().flatten()[:: tensor.numel() // _MOST_VALUES | 1].cpu()
    # One run may keep its inputs in FP32, and the other in BF16.
    values = values.bfloat16().view(torch.int16) if values.is_floating_point() else values.long()
    return array.array("q", values.tolist()).tobytes()


def _drops_out(module: Any) -> bool:
    own = "p" if "Dropout" in type(module).__name__ else None
    rates = (rate for name, rate in vars(module).items() if name == own or "dropout" in name)
    return bool(module.training) and any(type(rate) is float and rate > 0 for rate in rates)
