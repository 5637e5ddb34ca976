"""torchtitan: its converters and their filters, in 0.2 and in the config trees that follow it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook, leave_out_misaligned
from ..events import Layer, Option, Request
from ..layers.weights import precision_of_class
from ..patching import FAILED, After, Call
from ..protection.skipping import Saver

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement


def _attach_converters(probe: Probe, module: Any) -> None:
    converters = [
        found
        for name, found in vars(module).items()
        if name.endswith("Converter") and getattr(found, "__module__", "") == module.__name__
    ]
    if not converters:
        probe.record.problem(f"cannot read torchtitan's converters: {module.__name__} has none")
    for converter in converters:
        probe.descriptions.hooks.observe(converter, "__init__", functools.partial(_building, probe))
    tail = functools.partial(_choosing_tail, probe)
    probe.descriptions.hooks.observe(module, "nvfp4_bf16_tail_fqns", tail, optional=True)


def _attach_loss(probe: Probe, module: Any) -> None:
    """Count a chunked loss once: it runs a backward pass for each chunk, then returns the sum."""

    def chunking(*_: Any, **__: Any) -> After:
        probe.backward_depth += 1
        return lambda _result: setattr(probe, "backward_depth", probe.backward_depth - 1)

    for name, loss in list(vars(module).items()):
        if name.startswith("Chunked") and isinstance(loss, type):
            probe.step_hooks.observe(loss, "__call__", chunking)


def _building(probe: Probe, converter: Any, config: Any = None, *_: Any, **kwargs: Any) -> None:
    name = type(converter).__name__
    config = config or kwargs.get("job_config") or kwargs.get("config")
    if precision := precision_of_class(converter):
        probe.record.write(Request(precision, "framework", f"torchtitan's {name}"))
        probe.descriptions.describers.append(functools.partial(leave_out_misaligned, "torchtitan"))
    # Read first, because the converter takes its automatic filter out of the list.
    if has_flags := hasattr(config, "quantize"):
        config = config.quantize.linear.float8 if name.startswith("Float8") else None
    probe.record.write(Option("torchtitan.settings", "flags" if has_flags else "config"))
    for key in ("filter_fqns", "fqns") if "Linear" in name else ():
        if (names := getattr(config, key, None)) is not None:
            probe.record.write(Option(f"torchtitan.{key}", ",".join(names)))


def _choosing_tail(probe: Probe, *_: Any, **__: Any) -> After:
    def chosen(converted: Any) -> None:
        def describe(layer: Layer, placement: Placement) -> None:
            path = placement.path
            if path.startswith("layers.") and not path.startswith(tuple(converted)):
                layer.declared, layer.declared_by = "bf16", "torchtitan's nvfp4_bf16_tail_fqns"

        if converted is not FAILED:
            probe.descriptions.describers.append(describe)

    return chosen


def _closer() -> Callable[[], None] | None:
    """The running trainer's `close`, which torchtitan calls only after an Exception."""
    for frame, _ in walk_stack(sys._getframe()):
        trainer = frame.f_locals.get("self") if frame.f_code.co_name == "train" else None
        if any(kind.__module__.startswith("torchtitan.") for kind in type(trainer).__mro__):
            return getattr(trainer, "close", None)
    return None


_CONVERTERS = [f"torchtitan.components.quantization.{name}" for name in ("float8", "mx", "nvfp4")]
_CHECKPOINT = Saver(
    "torchtitan's checkpoint",
    (
        "torchtitan.components.checkpoint:CheckpointManager._should_save",
        "torchtitan.components.checkpointer.dcp:CheckpointManager._should_save",
        "torchtitan.components.checkpointer.base:BaseCheckpointManager._should_save",
    ),
    result=lambda _call: False,
    is_due=Call.make,
    needs_peers=True,
)
ADAPTER = Adapter(
    ("torchtitan",),
    hooks=(
        Hook(_CONVERTERS, _attach_converters, reads="torchtitan's converters"),
        Hook(["torchtitan.components.loss"], _attach_loss),
    ),
    savers=[_CHECKPOINT],
    closer=_closer,
    is_edited=True,
    without_graphs="give torchtitan --training.disable_cuda_graphs",
)
