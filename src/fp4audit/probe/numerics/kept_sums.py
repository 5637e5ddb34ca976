"""Watches the tensor in which a weight's gradient waits between backward passes.

After a reduction that tensor holds terms which only other ranks know, so it cannot be held against
this rank's Wgrads. But whether it was empty at first, and then never emptied, shows on any rank.
"""

from typing import Any

import torch

from ..layers.shards import is_partitioned, partition_of
from ..layers.weights import gradient_of
from .accounts import fit
from .comparison import Figures
from .reductions import Reductions, Terms
from .samples import is_readable

_VALUES = 4096
# A sum that holds this much of an earlier one has been given that back.
_RETURNED = 0.8
_UNCHANGED = 0.01


class KeptSum:
    def __init__(self, holder: Any, device: Any, terms: Terms | None = None) -> None:
        self.terms = terms  # where the job itself may reduce `.grad`
        self.holder = holder  # the parameter, or what FSDP keeps in its place
        self._device = device  # of all samples: a job may offload its gradients to the host
        self._latest: Any = None  # the sum as the last pass left it
        self._emptied: Any = None  # all that it has been emptied of
        self._is_empty: Any = True  # as the running pass began
        self._calls: Any = 0
        self._carried: Any = 0.0
        self._lost: Any = 0.0  # squared

    def begin_pass(self, is_first: bool) -> None:
        now, before = self._read(), self._latest
        self._is_empty = True if now is None else ~now.any()
        if self.terms:
            self.terms.begin_pass(self._is_empty)
        # A step's first Wgrad may write over main_grad.
        if is_first and now is not None and not hasattr(self.holder, "main_grad"):
            self._carried = now.norm()
        if now is not None and before is not None:
            # Whatever else the job has done to it may have put the lost terms back.
            self._lost = self._lost * (self._is_empty | ~_differ(now, before))

    def end_pass(self) -> None:
        if (now := self._read()) is None:
            return
        before, self._latest = self._latest, now
        self._calls = self._calls + _differ(now, before).int()
        if before is not None:
            size = before.square().sum()
            returned = (now * before).sum() if now.shape == before.shape else 0.0
            is_gone = self._is_empty * (returned < _RETURNED * size)
            self._lost = self._lost + size * is_gone
            self._emptied = _plus(before * is_gone, self._emptied)

    def figures(self) -> Figures:
        if self._latest is None:
            return {}
        size = self._latest.norm()
        return {"calls": self._calls, "size": size, "carried": self._carried / size}

    def loss(self, final: Any, reductions: Reductions | None) -> Figures:
        """What emptying has cost `final`, the optimizer's gradient, if that can be told.

        A job may empty the sum into another. If nothing shows whether it did, `error` is left out.
        """
        is_lost, squares = None, None
        if self._lost:
            final = partition_of(self.holder) if is_partitioned(self.holder) else final
            is_lost, squares = self._lacks(final), (self._lost, self._latest.square().sum())
        if is_lost is None and reductions and self.terms and self.terms.earlier.any():
            is_lost = reductions.are_lost(self.terms, final)
            squares = self.terms.earlier.square().sum(), self.terms.later.square().sum()
        if squares is None or is_lost is False:
            return {}
        lost, left = squares
        error = {"error": (lost / (lost + left)).sqrt()} if is_lost else {}
        return error | {"last_error": torch.zeros_like(lost)}

    def _lacks(self, final: Any) -> bool | None:
        if (values := _sample(final, self._device)) is None:
            return None
        if _is_bucket(self.holder, final) and values.any():
            return True
        for lacks, expected in ((True, self._latest), (False, _plus(self._latest, self._emptied))):
            if values.shape == expected.shape and fit(values, expected)[0] < _UNCHANGED:
                return lacks
        return None

    def _read(self) -> Any:
        read = partition_of if is_partitioned(self.holder) else gradient_of
        return _sample(read(self.holder), self._device)


def _plus(sample: Any, other: Any) -> Any:
    return sample + other if other is not None and other.shape == sample.shape else sample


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
