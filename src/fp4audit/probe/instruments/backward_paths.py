"""Finds the frozen and evaluating layers that a backward pass goes through.

Their Dgrad usually shows that. But an autograd.Function or a compiled region may compute it with a
kernel that the probe cannot see, and the layer would then pass for one that is only evaluated.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..events import Reached
from ..instrument import Instrument, Step, Window
from ..layers.copies import may_be_copy
from ..layers.lineage import nodes_behind
from ..layers.owners import LINEAR, Layer
from ..layers.tape import Forward
from ..layers.weights import fits, is_frozen, weights_of
from ..record import Record
from .gemms import Gemms


class BackwardPaths(Instrument):
    """Walks the autograd graph, but only in a step in which such a layer is new."""

    def __init__(self, record: Record, gemms: Gemms) -> None:
        super().__init__(record)
        self._gemms = gemms
        self._known_sites = 0
        self._idle: set[tuple[int, bool]] = set()
        self._is_due = False

    def attach(self, window: Window, step: Step) -> None:
        self._known_sites = 0

    def before_backward(self, outputs: Sequence[Any], loss: Any) -> None:
        sites = self._gemms.placed[self._known_sites :]
        self._known_sites += len(sites)
        # Every GEMM of Transformer Engine is seen.
        idle = {_occasion(f) for call, f, _ in sites if call.backend != "te" and _seems_idle(f)}
        self._is_due |= not idle <= self._idle
        self._idle |= idle
        for node in _functions_behind(outputs) if self._is_due else []:
            forwards = self._gemms.tape.inside(node)
            if self._idle.isdisjoint(map(_occasion, forwards)) or "Checkpoint" in node.name():
                continue
            doubtful = _may_need_dgrad(node, forwards)
            for layer in (each.layer for each in forwards if each.layer.compiled):
                layer.is_left_out = is_frozen(layer) and layer not in doubtful
            if _gives_result_of(node, forwards[0]):
                self.record.write(Reached(list(map(_occasion, forwards))))
            if occasions := [_occasion(each) for each in forwards if each.layer in doubtful]:
                self.record.write(Reached(occasions, is_sure=False))

    def end_step(self, step: Step) -> None:
        self._is_due = False


def _occasion(forward: Forward) -> tuple[int, bool]:
    return forward.layer.id, forward.evaluating


def _gives_result_of(node: Any, last: Forward) -> bool:
    """Whether the node returns that GEMM's result. A loss may run a teacher on the side."""
    widths = (each.shape[-1] for each in node._input_metadata if each.shape)
    return last.n in widths and not last.layer.compiled


def _may_need_dgrad(node: Any, forwards: list[Forward]) -> set[Layer]:
    """The layers that this node's backward pass cannot be shown to leave out."""
    is_loss = all(len(each.shape) < 2 for each in node._input_metadata)
    saved, found = _saved_matrices(node), set()
    latest = {each.layer.address: each.layer for each in reversed(forwards)}
    for forward in filter(_seems_idle, forwards):
        layer = forward.layer
        addresses = {None, *map(_address, weights_of(layer))}
        # A cast that was freed may have left its place to a later layer's.
        addresses |= {layer.address} if latest[layer.address] is layer else set()
        keeps_weight = saved is None or any(
            fits(each, forward.k, forward.n) for at in addresses for each in saved.get(at, ())
        )
        keeps_weight = keeps_weight or _keeps_copy(forward, forwards, saved or {})
        # A compiled region has only what it saved. A Function may hold a weight in other ways.
        if keeps_weight or (not layer.compiled and (layer.has_live_input or not is_loss)):
            found.add(layer)
    return found


def _keeps_copy(forward: Forward, forwards: list[Forward], saved: dict[Any, list[Any]]) -> bool:
    """Whether a node has saved the weight in another form, which a Dgrad may read."""
    layer, owner = forward.layer, forward.layer.owner()
    held = () if layer.suffix else (*owner.buffers(recurse=False), *vars(owner).values())
    if any(at in saved for at in map(_address, held) if at is not None):
        return True
    # A student may have begun as a copy of its teacher.
    others = [each.layer for each in forwards if each.layer.kind == LINEAR]
    trained = [w for x in others if x.owner() is not None for w in weights_of(x) if w.requires_grad]

    def is_among(matrix: Any, weights: list[Any]) -> bool:
        return any(may_be_copy(matrix, w) for w in weights if fits(w, forward.k, forward.n))

    return any(
        is_among(matrix, weights_of(layer)) and not is_among(matrix, trained)
        for matrices in saved.values()
        for matrix in matrices
        if fits(matrix, forward.k, forward.n)
    )


def _saved_matrices(node: Any) -> dict[int | None, list[Any]] | None:
    """By address. None if hooks have packed them, as running those would disturb the job."""
    try:
        saved = node._raw_saved_tensors
    except RuntimeError:  # an earlier backward pass has freed them
        return None
    if not all(getattr(each, "unpack_hook", True) is None for each in saved):
        return None
    found: dict[int | None, list[Any]] = {}
    for tensor in (each.data for each in saved if each.data is not None):
        found.setdefault(_address(tensor), []).append(tensor)
    return found


def _address(tensor: Any) -> int | None:
    """None for a tensor subclass, and for a weight that FSDP has freed."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain and tensor.untyped_storage().nbytes() else None


def _seems_idle(forward: Forward) -> bool:
    layer = forward.layer
    if forward.no_grad or layer.kind != LINEAR or layer.owner() is None:
        return False
    return forward.evaluating or not any(weight.requires_grad for weight in weights_of(layer))


def _functions_behind(outputs: Iterable[Any]) -> Iterator[Any]:
    function = torch.autograd.function.BackwardCFunction
    return (node for node in nodes_behind(outputs) if isinstance(node, function))
