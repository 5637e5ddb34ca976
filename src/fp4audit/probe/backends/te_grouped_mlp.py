"""Transformer Engine's fused grouped MLP, whose GEMMs go to cuDNN's Python wrappers.

Their kernels have one name for NVFP4 and MXFP8, so only the operands tell which ran.
"""

import functools
import inspect
import re
from typing import Any

from ..core import Probe
from ..layers.callers import called_from
from ..operands.tap import no_operands
from ..patching import After, Before
from .formats import block_format
from .te_gemms import describe_call, open_gemm
from .te_storage import Operand

_GETTER = re.compile(r"grouped_gemm_\w+_kernel")


def attach(probe: Probe, module: Any) -> None:
    """Hook the class methods that fetch the wrappers, so that only the job imports cuDNN's."""
    for cls in filter(inspect.isclass, list(vars(module).values())):
        is_fused_mlp = hasattr(cls, "grouped_gemm_quant_kernel")
        if is_fused_mlp and {"fuser_forward", "fuser_backward"} <= vars(cls).keys():
            probe.numerics.experts.observe(probe.tap.hooks, cls)
        for name, found in list(vars(cls).items()) if cls.__module__ == module.__name__ else []:
            if _GETTER.fullmatch(name) and isinstance(found, classmethod):
                before = functools.partial(_wgrad if "wgrad" in name else _gemm, probe)
                probe.gemms.hooks.replace(cls, name, functools.partial(_observing, probe, before))


def _observing(probe: Probe, before: Before, getter: Any) -> Any:
    @functools.cache
    def observed(wrapper: Any) -> Any:
        return wrapper and probe.gemms.hooks.wrap(wrapper, before)

    return functools.wraps(getter)(lambda cls: observed(getter(cls)))


def _gemm(probe: Probe, *, a_tensor: Any, sfa_tensor: Any, **given: Any) -> After | None:
    """Tokens times weights, each as (rows, summed dimension, groups), or the weights by address."""
    format_ = block_format(a_tensor.dtype, sfa_tensor)
    tokens, stored = a_tensor.shape[:2]
    if (weights := given.get("b_tensor")) is None:
        of_weight, n = block_format(given["b_dtype"], sfa_tensor), given["n"]
    else:
        of_weight = block_format(weights.dtype, given["sfb_tensor"])
        n = weights.shape[0] * weights.shape[1] // stored
    k = stored * format_.values_per_element
    # One wrapper serves FC2's Fprop and FC1's Dgrad.
    layout, shape = ("TN", (n, k)) if called_from("fuser_forward") else ("NN", (k, n))
    operands = Operand(of_weight, *shape), Operand(format_, tokens, k)
    return _open(probe, layout, operands, given["padded_offsets"])


def _wgrad(probe: Probe, *, a_tensor: Any, b_tensor: Any, **given: Any) -> After | None:
    """Of (outputs, tokens) and (tokens, inputs)."""
    of_gradient = block_format(a_tensor.dtype, given["sfa_tensor"])
    tokens = a_tensor.shape[1] * of_gradient.values_per_element
    x = Operand(block_format(b_tensor.dtype, given["sfb_tensor"]), tokens, b_tensor.shape[1])
    gradient = Operand(of_gradient, tokens, a_tensor.shape[0])
    return _open(probe, "NT", (x, gradient), given["offsets_tensor"])


def _open(
    probe: Probe, layout: str, operands: tuple[Operand, Operand], offsets: Any
) -> After | None:
    call = describe_call("te", layout, *operands, len(offsets))
    if leave := open_gemm(probe, call, layout, ()):
        probe.gemms.keep_offsets(offsets, operands[1].rows)
    return probe.tap.around(leave, no_operands)
