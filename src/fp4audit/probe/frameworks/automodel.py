"""NeMo Automodel: the `fp8` section of its config, which has torchao convert the model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ..adapter import Adapter, Hook, leave_out_misaligned
from ..events import Option
from ..patching import FAILED, After

if TYPE_CHECKING:
    from ..core import Probe


def _attach(probe: Probe, module: Any) -> None:
    def building(config: Any, *_: Any, **__: Any) -> After:
        def built(result: Any) -> None:
            if result is FAILED or not config.enabled:
                return
            probe.request("fp8", "framework", "NeMo Automodel's fp8.enabled")
            probe.record.write(Option("automodel.fp8", "enabled"))
            probe.record.write(Option("automodel.filter_fqns", ",".join(config.filter_fqns)))
            describe = functools.partial(leave_out_misaligned, "NeMo Automodel")
            probe.descriptions.describers.append(describe)

        return built

    probe.descriptions.hooks.observe(module.FP8Config, "__init__", building)


ADAPTER = Adapter(
    ("nemo_automodel",), hooks=[Hook(["nemo_automodel.components.quantization.fp8"], _attach)]
)
