"""Delayed scaling begins with no amax history, and its first scales are nobody's fault.

A job that has lost its history at a resume looks the same. Only the campaign can tell them apart,
by whether the layer had delayed scaling in the step from which the job goes on.
"""

from fp4audit.audit.model import Audit
from fp4audit.probe.events import DELAYED_SCALING_STEPS


def starting_layers(since: dict[str, int], audit: Audit, steps: range) -> set[str]:
    """The layers that may have such scales in a look's steps. Brings `since` up to date."""
    delayed = {gemm.module for gemm in audit.gemms if gemm.module and gemm.scaling == "delayed"}
    for module in {gemm.module or "" for gemm in audit.gemms if not gemm.forward_only} - delayed:
        since.pop(module, None)
    return {x for x in delayed if steps[0] < since.setdefault(x, steps[-1]) + DELAYED_SCALING_STEPS}


def excuse(audit: Audit, layers: set[str]) -> None:
    """Leaves out what their scales may spoil. The layers before them may get no gradient either."""
    audit.numerics = [row for row in audit.numerics if row.module not in layers]
    audit.accumulations = [row for row in audit.accumulations if row.module not in layers]
    for layer in audit.layers:
        if layer.gradient == "zero":
            layer.gradient = None
