"""torchtitan: its converters and their filters, in 0.2 and in the config trees that follow it."""

import functools
from typing import Any

from ..core import Probe
from ..events import Layer, Option, Request
from ..hooks import FAILED, After
from ..layers.naming import Placement
from ..layers.weights import precision_of_class
from .defaults import leaves_out_misaligned


def attach_converters(probe: Probe, module: Any) -> None:
    for name, converter in list(vars(module).items()):
        if name.endswith("Converter") and getattr(converter, "__module__", "") == module.__name__:
            probe.hooks.patch(converter, "__init__", functools.partial(_building, probe))
    tail = functools.partial(_choosing_tail, probe)
    probe.hooks.patch(module, "nvfp4_bf16_tail_fqns", tail, optional=True)


def attach_loss(probe: Probe, module: Any) -> None:
    """A chunked loss runs a backward pass for each chunk, and then returns their sum."""

    def chunking(*_: Any, **__: Any) -> After:
        probe.backward_depth += 1
        return lambda _result: setattr(probe, "backward_depth", probe.backward_depth - 1)

    for name, loss in list(vars(module).items()):
        if name.startswith("Chunked") and isinstance(loss, type):
            probe.hooks.patch(loss, "__call__", chunking)


def _building(probe: Probe, converter: Any, config: Any = None, *_: Any, **kwargs: Any) -> None:
    name = type(converter).__name__
    config = config or kwargs.get("job_config") or kwargs.get("config")
    if precision := precision_of_class(converter):
        probe.record.write(Request(precision, "framework", f"torchtitan's {name}"))
        probe.descriptions.describers.append(functools.partial(leaves_out_misaligned, "torchtitan"))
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
