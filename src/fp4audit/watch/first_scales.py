"""Delayed scaling begins with no amax history, and its first scales are nobody's fault.

A job that has lost its history at a resume looks the same. Only the campaign can tell them apart,
by whether the layer had delayed scaling in the step from which the job goes on.

Transformer Engine says which layers have it. Any other shows it by scales that lag its operands.
"""

from fp4audit.audit.model import Audit
from fp4audit.probe.events import (
    DELAYED_SCALING_STEPS,
    LAGGING,
    ZEROS,
    Layer,
    Numbers,
    may_be_delayed,
)
from fp4audit.readers.run_folder import ProcessRecord

Passes = set[tuple[str, str]]  # each with its layer


def lagging_passes(record: ProcessRecord) -> Passes:
    names = {layer.id: layer.module for layer in record.of(Layer)}
    lagging = (each for each in record.of(Numbers) if each.figures.get(LAGGING))
    return {(names[each.layer], each.pass_) for each in lagging if each.layer in names}


def starting_layers(
    since: dict[str, int], audit: Audit, steps: range, lagging: Passes, wrong: Passes
) -> set[str]:
    """The layers that may have such scales in a look's steps. Brings `since` up to date."""
    declared = {gemm.module for gemm in audit.gemms if gemm.module and gemm.scaling == "delayed"}
    # A history may happen to give the operands' own scales, so one look does not unsay another.
    possible = {g.module for g in audit.gemms if may_be_delayed(g.backend, g.scaling)}
    delayed = declared | {module for module, _ in lagging} | {x for x in since if x in possible}
    for module in {gemm.module or "" for gemm in audit.gemms if not gemm.forward_only} - delayed:
        since.pop(module, None)
    new = {x for x in delayed if steps[0] < since.setdefault(x, steps[-1]) + DELAYED_SCALING_STEPS}
    # Such a layer may have had its history for long, so it is judged unless its scales do harm.
    return new if any(module in new for module, _ in lagging & wrong) else new & declared


def excuse(audit: Audit, layers: set[str]) -> None:
    """Leaves out what their scales may spoil. The layers before them may get no gradient either."""
    audit.numerics = [row for row in audit.numerics if row.module not in layers]
    audit.accumulations = [row for row in audit.accumulations if row.module not in layers]
    for layer in audit.layers:
        if layer.gradient in ZEROS:
            layer.gradient = None
