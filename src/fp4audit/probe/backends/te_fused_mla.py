"""Transformer Engine's fused query projection of latent attention, whose Fprop goes to cuDNN."""

import functools
from typing import Any

from ..core import Probe
from ..layers.callers import callers
from ..layers.owners import LINEAR
from ..operands.tap import no_operands
from ..patching import After
from .te_gemms import describe_call
from .te_storage import read_operand


def attach(probe: Probe, module: Any) -> None:
    before = functools.partial(_fprop, probe)
    probe.gemms.hooks.observe(module.FusedMLAQUpProjRopeQuant, "run", before)


def _fprop(probe: Probe, _cls: Any, x: Any, w: Any, *_: Any, **__: Any) -> After | None:
    call = describe_call("te", "TN", read_operand(w), read_operand(x), 1)._replace(on_gpu=x.is_cuda)
    if not probe.wants(call):
        return None
    # Megatron's attention hands over the weight of this layer, without calling it.
    where = callers(up_to_module=True)
    owner = getattr(where.module, "linear_q_up_proj", None)
    suffix = "" if owner else "q_up_proj"
    layer = probe.layers.get(LINEAR, owner or where.module, suffix, call.k, call.n)
    return probe.tap.around(probe.gemms.forward(call, layer, where), no_operands)
