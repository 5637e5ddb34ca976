"""torchao, as torchtitan uses it too: float8, MXFP8 and NVFP4 training."""

from typing import Any

from ..core import Probe
from ..events import Layer
from ..hooks import After
from ..layers.naming import Placement
from ..layers.owners import matrices

_PRECISIONS = {"NVFP4": "nvfp4", "MXFP8": "mxfp8", "Float8": "fp8"}


def attach_layers(probe: Probe, _torchao: Any) -> None:
    probe.descriptions.describers.append(_describe)


def attach_conversion(probe: Probe, module: Any) -> None:
    def converting(*_: Any, **__: Any) -> None:
        probe.request("fp8", "framework", "torchao's convert_to_float8_training")

    probe.hooks.patch(module, "convert_to_float8_training", converting)


def attach_quantize(probe: Probe, module: Any) -> None:
    def quantizing(_model: Any = None, config: Any = None, *_: Any, **__: Any) -> None:
        precision = _precision_of(config)
        if precision and "Training" in type(config).__name__:
            probe.request(precision, "framework", f"torchao's {type(config).__name__}")

    probe.hooks.patch(module, "quantize_", quantizing)


def attach_casts(probe: Probe, module: Any) -> None:
    """Uncompiled, a cast is a run of ordinary kernels whose names do not give it away."""

    def casting(*_: Any, **__: Any) -> After | None:
        return probe.casts.open() if probe.is_tracing() else None

    probe.hooks.patch(module, "hp_tensor_to_float8_dynamic", casting, optional=True)


def _describe(layer: Layer, placement: Placement) -> None:
    module = placement.chain[-1]
    # Newer recipes keep nn.Linear and wrap its weight.
    precision = next(filter(None, map(_precision_of, [module, *matrices(module).values()])), None)
    if precision is None:
        return
    attributes = vars(module)
    is_emulated = getattr(attributes.get("config"), "emulate", False) or "EMULATED" in str(
        attributes.get("kernel_preference")
    )
    layer.converted, layer.emulated = precision, bool(is_emulated)


def _precision_of(value: Any) -> str | None:
    names = [cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torchao")]
    return next(
        (p for name in names for start, p in _PRECISIONS.items() if name.startswith(start)), None
    )
