"""torchtitan: its converters and their filters, in the flags of 0.2 and in later config trees."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook, exists, leave_out_misaligned
from ..events import Layer, Option, Request, Selector
from ..layers.weights import converted_to, precision_of_class
from ..patching import FAILED, After, Call
from ..protection.skipping import Saver

if TYPE_CHECKING:
    from ..core import Probe
    from ..layers.naming import Placement

# What a recipe that torchtitan ships leaves out, by the end of its function's name.
_LEFT_OUT = {"_nvfp4_ffn_mxfp8_attn": ("wkv_a", "wkv_b")}


class _Conversion:
    """What a job's converters ask for, taken together."""

    def __init__(self, probe: Probe) -> None:
        self._record = probe.record
        self._converters: list[tuple[str, str, list[str]]] = []  # name, precision and fqns
        self._before_tail: tuple[str, ...] | None = None
        self._left_out: dict[str, str] = {}  # the end of a layer's path, and the recipe
        self._roots: set[int] = set()
        probe.descriptions.describers.append(self._describe)

    def building(self, converter: Any, config: Any = None, *_: Any, **kwargs: Any) -> None:
        name = type(converter).__name__
        config = config or kwargs.get("job_config") or kwargs.get("config")
        if hasattr(config, "quantize"):
            config = config.quantize.linear.float8 if name.startswith("Float8") else None
        # Read first, because the converter takes its automatic filter out of the list.
        for key in ("filter_fqns", "fqns") if "Linear" in name and "Grouped" not in name else ():
            if (names := getattr(config, key, None)) is not None:
                self._record.write(Option(f"torchtitan.{key}", ",".join(names)))
        if precision := precision_of_class(converter):
            self._record.write(Request(precision, "framework", f"torchtitan's {name}"))
            self._converters.append((name, precision, list(getattr(config, "fqns", []))))
        for frame, _line in walk_stack(sys._getframe()):
            recipe = frame.f_code.co_name
            if frame.f_globals.get("__name__", "").startswith("torchtitan"):
                ends = (end for key in _LEFT_OUT if recipe.endswith(key) for end in _LEFT_OUT[key])
                self._left_out |= dict.fromkeys(ends, recipe)

    def choosing_tail(self, *_: Any, **__: Any) -> After:
        def chosen(converted: Any) -> None:
            if converted is not FAILED:
                self._before_tail = tuple(converted)

        return chosen

    def _describe(self, layer: Layer, placement: Placement) -> None:
        precisions = {precision: name for name, precision, _ in self._converters}
        if not precisions:
            return
        path, converted = placement.path, converted_to(placement.chain[-1])
        leave_out_misaligned("torchtitan", layer, placement, 128 if "nvfp4" in precisions else 16)
        if not converted and (recipe := self._left_out.get(path.rpartition(".")[2])):
            layer.declared, layer.declared_by = "bf16", f"torchtitan's recipe {recipe}"
        is_tail = self._before_tail and not path.startswith(self._before_tail)
        if is_tail and path.startswith("layers.") and converted in (None, "nvfp4"):
            layer.declared, layer.declared_by = "bf16", "torchtitan's nvfp4_bf16_tail_fqns"
        # The lowest is the job's request. Each converter speaks for the layers that it took.
        if len(precisions) > 1:
            self._try_fqns(placement.chain[0])
            if converted and converted in precisions and not layer.declared:
                layer.declared = converted
                layer.declared_by = f"torchtitan's {precisions[converted]}"

    def _try_fqns(self, root: Any) -> None:
        """Tell of a converter that names nothing, whose layers another may have taken."""
        from ..layers.naming import below

        if id(root) not in self._roots:
            self._roots.add(id(root))
            paths = "\n".join(placed.path for placed in below(root))
            for name, _, fqns in filter(lambda converter: converter[2], self._converters):
                is_matched = any(entry in paths for entry in fqns)
                self._record.write(Selector(fqns[0], f"the fqns of {name}", is_matched))


_conversion = functools.cache(_Conversion)


def _attach_settings(probe: Probe, _module: Any) -> None:
    """Tell the releases apart by their layout, since a clone has no version."""
    has_trees = exists("torchtitan.config.configurable")
    probe.record.write(Option("torchtitan.settings", "config" if has_trees else "flags"))
    if exists("torchtitan.config.loader"):
        probe.record.write(Option("torchtitan.flags", "none"))


def _attach_converters(probe: Probe, module: Any) -> None:
    converters = [
        found
        for name, found in vars(module).items()
        if name.endswith("Converter") and getattr(found, "__module__", "") == module.__name__
    ]
    if not converters:
        probe.record.problem(f"cannot read torchtitan's converters: {module.__name__} has none")
    for converter in converters:
        probe.descriptions.hooks.observe(converter, "__init__", _conversion(probe).building)


def _attach_tail(probe: Probe, module: Any) -> None:
    tail = _conversion(probe).choosing_tail
    probe.descriptions.hooks.observe(module, "nvfp4_bf16_tail_fqns", tail, optional=True)


def _attach_loss(probe: Probe, module: Any) -> None:
    """Count a chunked loss once: it runs a backward pass for each chunk, then returns the sum."""

    def chunking(*_: Any, **__: Any) -> After:
        probe.backward_depth += 1
        return lambda _result: setattr(probe, "backward_depth", probe.backward_depth - 1)

    for name, loss in list(vars(module).items()):
        if name.startswith("Chunked") and isinstance(loss, type):
            probe.step_hooks.observe(loss, "__call__", chunking)


def _closer() -> Callable[[], None] | None:
    """The running trainer's `close`, which torchtitan calls only after an Exception."""
    for frame, _ in walk_stack(sys._getframe()):
        trainer = frame.f_locals.get("self") if frame.f_code.co_name == "train" else None
        if any(kind.__module__.startswith("torchtitan.") for kind in type(trainer).__mro__):
            return getattr(trainer, "close", None)
    return None


_CONVERTERS = [f"torchtitan.components.quantization.{name}" for name in ("float8", "mx", "nvfp4")]
_CONVERTERS.append("torchtitan.config.transform.quantization")
_TAILS = ["torchtitan.components.quantization.nvfp4", "torchtitan.quantization.nvfp4.utils"]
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
        Hook(_TAILS, _attach_tail),
        Hook(["torchtitan"], _attach_settings),
        Hook(["torchtitan.components.loss"], _attach_loss),
    ),
    savers=[_CHECKPOINT],
    evaluators=["torchtitan.components.validator:Validator.validate"],  # from 0.4
    closer=_closer,
    is_edited=True,
    # These fit every release that has the feature.
    ways_out={
        "graphs": "turn on torchtitan's training.disable_cuda_graphs",
        "experts": "use torchtitan's standard, all-to-all token dispatcher",
        "dist-moe": "leave out torchtitan's DistMoeTransform and dist_moe_runtime",
        "symmetric memory": "turn off torchtitan's async tensor parallelism and symmetric FSDP",
        "torchft": "turn off torchtitan's fault_tolerance.enable",
    },
)
