"""Tells when the job leaves off training to evaluate, save or load, and when it is done."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..adapter import Adapter
from ..events import EVALUATION, RESUME, SAVE
from ..hooks import Hooks
from ..patching import substitute
from ..protection.savers import DISTRIBUTED_CHECKPOINTS
from ..protection.skipping import Saver

# What comes again within so many steps is a part of the step, as a teacher's eval mode is.
_ROUTINE_STEPS = 3
_SAVERS = ("torch.serialization:save", "safetensors.torch:save_file")
_LOADERS = (
    "torch.nn.modules.module:Module.load_state_dict",
    "torch.optim.optimizer:Optimizer.load_state_dict",
    "torch.distributed.checkpoint.state_dict_loader:load",
)


class Pauses:
    """`on_begin` and `on_end` are called only on the thread that trains."""

    def __init__(
        self, hooks: Hooks, on_begin: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self.seen: set[str] = set()  # the kinds since they were last taken
        self._hooks, self._on_begin, self._on_end = hooks, on_begin, on_end
        self._thread, self._step = threading.get_ident(), 0
        self._latest: dict[Hashable, tuple[int, bool]] = {}  # the step, and if it was routine
        self._depth, self._is_evaluating = 0, False

    def observe(self, frameworks: Sequence[Adapter]) -> None:
        savers = (saver for each in frameworks for saver in each.savers)
        for target in (target for each in frameworks for target in each.evaluators):
            substitute(target, functools.partial(self._pausing, EVALUATION))
        self._hooks.replace(torch.nn.Module, "train", self._switching)
        # One that is only asked whether to save is asked in every step.
        sure = [each for each in (*savers, *DISTRIBUTED_CHECKPOINTS) if each.is_due is Saver.is_due]
        for target in (*_SAVERS, *(target for each in sure for target in each.targets)):
            substitute(target, functools.partial(self._pausing, SAVE))
        for target in _LOADERS:
            substitute(target, functools.partial(self._pausing, RESUME))

    def end_step(self) -> None:
        self._thread, self._is_evaluating = threading.get_ident(), False
        self._step += 1
        if self._latest and self._step % 64 == 0:
            recent = self._step - _ROUTINE_STEPS
            self._latest = {k: v for k, v in list(self._latest.items()) if v[0] >= recent}

    def _switching(self, original: Any) -> Any:
        # Some loops call it in every step, and it calls itself for every module.
        @functools.wraps(original)
        def train(module: Any, mode: bool = True) -> Any:
            if mode is not getattr(module, "training", mode) and not torch.compiler.is_compiling():
                self._hooks.guarded(self._switched, module, mode)
            return original(module, mode)

        return train

    def _switched(self, module: Any, is_training: bool) -> None:
        if not is_training:
            if self._begins(EVALUATION, id(module)):
                self._is_evaluating = True
        elif self._is_evaluating and threading.get_ident() == self._thread:
            self._is_evaluating = False
            self._ends()

    def _pausing(self, kind: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded = self._hooks.guarded
        if (args and guarded(_is_no_pause, kind, *args)) or not guarded(self._begins, kind, kind):
            return original(*args, **kwargs)
        self._depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._depth -= 1
            self._is_evaluating &= kind != EVALUATION
            self._hooks.guarded(self._ends)

    def _begins(self, kind: str, cause: Hashable) -> bool:
        """Note it. False if it does not hold up the training."""
        step, is_routine = self._latest.get(cause, (self._step, False))
        if step < self._step:
            is_routine = self._step - step <= _ROUTINE_STEPS
        self._latest[cause] = self._step, is_routine
        if is_routine:
            return False
        self.seen.add(kind)
        if threading.get_ident() != self._thread:
            return False
        if not (self._depth or self._is_evaluating):
            self._on_begin()
        return True

    def _ends(self) -> None:
        if not (self._depth or self._is_evaluating):
            self._on_end()


def _is_no_pause(kind: str, subject: Any, *rest: Any) -> bool:
    """Pickling a tensor saves its storage, and a moving average loads a model that rests."""
    if kind == RESUME and isinstance(subject, torch.nn.Module):
        return not any(weight.requires_grad for weight in subject.parameters())
    if kind == RESUME and isinstance(subject, torch.optim.Optimizer) and rest:
        return not rest[0].get("state")  # Megatron's loads an empty one as it is built
    return bool(torch.is_storage(subject))
