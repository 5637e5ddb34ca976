"""Patches through which the probe sees the job's calls, and can never disturb them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .patching import FAILED, Before, Patches, traced_by_compiler
from .record import Record

_eval_frame = torch._C._dynamo.eval_frame
_is_compiling = torch.compiler.is_compiling


class Hooks(Patches):
    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record

    def guarded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run probe code out of Dynamo's sight. Its errors go to the record, not into training."""
        if self._record.is_of_worker:
            return None
        dynamo_callback = _eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            name = getattr(function, "__qualname__", "a hook")
            self._record.problem(f"the probe failed in {name}: {error!r}")
            return None
        finally:
            _eval_frame.set_eval_frame(dynamo_callback)

    def wrap(self, original: Any, before: Before, *, breaks_graph: bool = False) -> Any:
        """`original`, observed. Compiled code traces through it unseen, unless `breaks_graph`."""
        guarded = self.guarded

        def note_tracing() -> bool:
            traced_by_compiler.add(observed)
            return True

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() and note_tracing():
                return original(*args, **kwargs)
            after = guarded(before, *args, **kwargs) if self.is_applied else None
            result = FAILED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                if after is not None:
                    guarded(after, result)

        # Dynamo calls a function with this mark as it traces, and compiles only the result.
        note_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
        hide_from_dynamo(observed)
        if breaks_graph:
            observed._torchdynamo_disable = True  # type: ignore[attr-defined]
        return observed

    def observe(
        self,
        owner: Any,
        name: str,
        before: Before,
        *,
        optional: bool = False,
        everywhere: bool = False,
        breaks_graph: bool = False,
    ) -> None:
        """Observe a function of a module or class. `optional` is for what some releases lack."""
        if inspect.getattr_static(owner, name, None) is not None:
            wrap = functools.partial(self.wrap, before=before, breaks_graph=breaks_graph)
            self.replace(owner, name, wrap, everywhere=everywhere)
        elif not optional:
            self._record.problem(f"cannot observe {owner.__name__}.{name}: it does not exist")

    def observe_operator(self, overload: Any, before: Before) -> None:
        """Observe an operator on every thread, compiled code's calls included.

        BackendSelect is the last key before a device's kernel, below autograd, autocast and tensor
        subclasses. A dispatch mode would see as much, but it changes how operators decompose and
        turns torch.compile off. `before` is given the dispatch keys first.
        """
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        def redispatch(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            return overload.redispatch(keys & below, *args, **kwargs)

        hide_from_dynamo(redispatch)
        kernel = self.wrap(redispatch, before)
        self.replace_kernel(overload, "BackendSelect", kernel, with_keyset=True)


def is_wrapper(function: Any) -> bool:
    """Whether `Hooks.wrap` made it."""
    return getattr(function, "__globals__", None) is globals()


def hide_from_dynamo(function: Any) -> None:
    """Keep Dynamo from compiling this frame; the frames that it calls are treated as usual."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)


hide_from_dynamo(Hooks.guarded)
