"""torch's pipelining, whose stages may each number their layers from 0."""

import weakref
from typing import Any

from ..core import Probe
from ..events import Layer
from ..layers.naming import Placement
from ..patching import After


def attach(probe: Probe, module: Any) -> None:
    stages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def building(_stage: Any, submodule: Any, stage_index: int, *_: Any, **__: Any) -> None:
        stages[submodule] = stage_index

    def describe(layer: Layer, placement: Placement) -> None:
        layer.stage = next((stages[each] for each in placement.chain if each in stages), None)

    def finding_shapes(*_: Any, **__: Any) -> After:
        probe.is_finding_shapes = True
        return lambda _result: setattr(probe, "is_finding_shapes", False)

    for name in ("_prepare_forward_infra", "_prepare_backward_infra"):
        probe.descriptions.hooks.observe(module.PipelineStage, name, finding_shapes, optional=True)
    probe.descriptions.hooks.observe(module._PipelineStageBase, "__init__", building)
    probe.descriptions.describers.append(describe)
