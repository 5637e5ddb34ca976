"""Watches the tensor in which a weight's gradient waits between backward passes.

After a reduction that tensor holds terms which only other ranks know, so it cannot be held against
this rank's Wgrads. But whether it was empty at first, and then never emptied, shows on any rank.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..layers.weights import gradient_of
from .accounts import fit
from .comparison import Figures
from .samples import is_readable

_VALUES = 4096
# A sum that holds this much of an earlier one has been given that back.
_RETURNED = 0.8
_UNCHANGED = 0.01


class KeptSum:
    def __init__(self, holder: Any, device: Any) -> None:
        self.holder = holder  # the parameter, or what FSDP keeps in its place
        self._device = device  # of all samples: a job may offload its gradients to the host
        self._latest: Any = None  # the sum as the last pass left it
        self._reduced: Any = None  # the same after an all-reduce, or zeros if it had changed before
        self._is_empty: Any = True  # as the running pass began
        self._terms: Any = 0
        self._carried: Any = 0.0
        self._lost: Any = 0.0  # squared

    def begin_pass(self, is_first: bool) -> None:
        now, before = _sample(gradient_of(self.holder), self._device), self._latest
        self._is_empty = True if now is None else ~now.any()
        # A step's first Wgrad may write over main_grad.
        if is_first and now is not None and not hasattr(self.holder, "main_grad"):
            self._carried = now.norm()
        if now is not None and before is not None:
            # Whatever else the job has done to it may have put the lost terms back.
            self._lost = self._lost * (self._is_empty | ~_differ(now, before))

    def end_pass(self) -> None:
        if (now := _sample(gradient_of(self.holder), self._device)) is None:
            return
        before, self._latest, self._reduced = self._latest, now, None
        self._terms = self._terms + _differ(now, before).int()
        if before is not None:
            size = before.square().sum()
            returned = (now * before).sum() if now.shape == before.shape else 0.0
            self._lost = self._lost + size * self._is_empty * (returned < _RETURNED * size)

    def reduce(self) -> Callable[[], None]:
        """The job is about to reduce the sum in place. Call the result once it has."""
        now, latest = _sample(self.holder.grad, self._device), self._latest

        def after() -> None:
            if now is not None and latest is not None and now.shape == latest.shape:
                is_unchanged = fit(now, latest)[0] < _UNCHANGED
                self._reduced = _sample(self.holder.grad, self._device) * is_unchanged

        return after

    def figures(self, final: Any) -> Figures:
        """`final` is the gradient that the optimizer gets, if that can be told."""
        if (latest := self._latest) is None:
            return {}
        size = latest.norm()
        figures = {"calls": self._terms, "size": size, "carried": self._carried / size}
        # A job may empty the sum into another, and so only what its optimizer gets can tell.
        if (values := _sample(final, self._device)) is not None:
            is_final = _is_bucket(self.holder, final) & values.any()
            for left in (latest, self._reduced):
                if left is not None and values.shape == left.shape:
                    is_final |= fit(values, left)[0] < _UNCHANGED
            if is_final and self._lost:
                figures["error"] = (self._lost / (self._lost + size**2)).sqrt()
                figures["last_error"] = torch.zeros_like(size)
        return figures


def _differ(now: Any, before: Any) -> Any:
    # FSDP1 keeps the whole gradient until it reduces that, and a shard afterwards.
    return (now != before).any() if before is not None and before.shape == now.shape else now.any()


def _is_bucket(holder: Any, final: Any) -> bool:
    """Whether the optimizer reads main_grad itself, which Megatron reduces after the last pass."""
    kept: Any = getattr(holder, "main_grad", None)
    return (
        is_readable(kept)
        and kept.untyped_storage().data_ptr() == final.untyped_storage().data_ptr()
    )


def _sample(gradient: Any, device: Any) -> Any:
    if not is_readable(gradient):
        return None
    # An odd stride, so that it meets every column.
    stride = (gradient.numel() // _VALUES) | 1
    return gradient.detach().reshape(-1)[::stride].to(device, torch.float64, copy=True)
