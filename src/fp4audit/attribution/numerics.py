"""One row of figures for each quantized layer and pass, or the reason why it has none."""

import math
from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

from fp4audit.attribution.zeroed import settle
from fp4audit.audit.model import OPERANDS, Accumulation, Gemm, Layer, Numbers, Update, Weights
from fp4audit.data import load_rules
from fp4audit.precision import is_low
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord

_FIGURES = {each.name for each in fields(Numbers) if each.type == float | None}
_OF_SUMS = [each.name for each in fields(Accumulation) if each.type == float | None]
# A cast reorders no neighbours but by random rounding, and an activation about a quarter.
_MOST_REORDERED = 0.05


def numbers(record: ProcessRecord, layers: dict[int, Layer], gemms: list[Gemm]) -> list[Numbers]:
    has_inspected = any(step.phase == events.INSPECTED for step in record.steps)
    looks: dict[tuple[str, str], list[events.Numbers]] = defaultdict(list)
    for look in record.of(events.Numbers):
        # The look during warm-up stands in only where the job ended before the inspected step.
        if look.layer in layers and (record.window_of(look) == 1) != has_inspected:
            looks[layers[look.layer].module, look.pass_].append(look)
    linear = {layer.module for layer in layers.values() if layer.kind == "linear"}
    does_more = {module for (module, _), own in looks.items() if any(map(_does_more, own))}
    # A hand-written layer may work out a Wgrad that nobody takes.
    discarded = {(layer.module, "wgrad") for layer in layers.values() if layer.frozen}
    # The inspected step cannot show how a layer did before it fell back.
    fallen = {
        (g.module or "", g.base_pass) for g in gemms if g.since_step and not is_low(g.dispatched)
    }
    discarded |= fallen - looks.keys()
    rows = {}
    for gemm in gemms:
        module, pass_ = key = gemm.module or "", gemm.base_pass
        if module in linear and pass_ in OPERANDS and is_low(gemm.dispatched):
            if module in does_more:
                rows[key] = Numbers(gemm.rank, *key, "not-a-product")
            elif own := [_row(record, module, look) for look in looks.get(key, [])]:
                rows[key] = _with_share(max(own, key=_excess), looks[key])
            else:
                rows[key] = Numbers(
                    gemm.rank, *key, _why_unseen(gemm) if has_inspected else "short"
                )
    for key, seen in looks.items():
        if key[0] not in linear or any(look.unjudged == events.CUT for look in seen):
            rows[key] = max((_row(record, key[0], look) for look in seen), key=_excess)
    for row in rows.values():
        settle(row, looks)
    return [row for key, row in rows.items() if key not in discarded]


def accumulations(record: ProcessRecord, layers: dict[int, Layer]) -> list[Accumulation]:
    rows = []
    for each in record.of(events.Accumulation):
        if layer := layers.get(each.layer):
            figures: dict[str, Any] = {name: each.figures.get(name) for name in _OF_SUMS}
            row = Accumulation(record.rank, layer.module, int(each.figures.get("calls") or 1))
            rows.append(replace(row, overwrites="overwrites" in each.figures, **figures))
    return rows


def weights(record: ProcessRecord, layers: dict[int, Layer]) -> list[Weights]:
    looks = [dict(vars(each)) for each in record.of(events.Weights) if each.layer in layers]
    return [Weights(record.rank, layers[look.pop("layer")].module, **look) for look in looks]


def updates(record: ProcessRecord, layers: dict[int, Layer]) -> list[Update]:
    return [
        Update(
            record.rank,
            layer.module,
            each.changed,
            each.holder,
            each.learning_rate,
            each.copies_moved,
            record.window_of(each),
        )
        for each in record.of(events.Update)
        if (layer := layers.get(each.layer)) and not layer.frozen
    ]


def _row(record: ProcessRecord, module: str, look: events.Numbers) -> Numbers:
    row = Numbers(record.rank, module, look.pass_, window=record.window_of(look))
    figures = {name: value for name, value in look.figures.items() if name in _FIGURES}
    if look.unjudged or not look.figures.get("size") or figures.get("recipe_error") is None:
        return replace(row, unjudged=look.unjudged or "no-signal")
    if row.window == 1 and _has_early_scale(look):
        return replace(row, unjudged="short")
    for name, value in figures.items():
        setattr(row, name, value)
    row.error = math.inf if row.error is None else row.error
    row.lone_hadamard = "lone_hadamard" in look.figures
    return row


def _with_share(row: Numbers, looks: list[events.Numbers]) -> Numbers:
    """Adds how few of its calls were looked at, and why not the others."""
    for look in looks:
        share = look.figures.get("seen_share")
        if row.error is not None and share is not None:
            row = replace(row, seen_share=share, unjudged=look.unjudged)
    return row


def _has_early_scale(look: events.Numbers) -> bool:
    """Delayed scaling's first scales may flush gradients, which later ones will not."""
    error, recipe = (look.figures.get(name) or 0 for name in ("error", "recipe_error"))
    scaled = look.figures.get("scaled_error") or 0
    limit: float = load_rules("checks")["wrong-result"]["max_ratio"]
    return look.pass_ != "fprop" and min(error, scaled) > limit * recipe


def _excess(row: Numbers) -> float:
    """A row's error beyond its recipe's, by which the worst of a layer's groups is chosen."""
    return -math.inf if row.error is None else row.error - (row.recipe_error or 0)


def _does_more(look: events.Numbers) -> bool:
    """Whether a result that is off may be that of more than a product, and so cannot be blamed."""
    kernel, error, recipe = map(look.figures.get, ("kernel_error", "error", "recipe_error"))
    if recipe is None or (error or 0) <= 2 * recipe:
        return False
    if "unproved" in look.figures:
        return True
    changes_input = (look.figures.get("reordered") or 0) > _MOST_REORDERED
    return changes_input or (
        kernel is not None and 2 * kernel < (error or 0) and kernel < 2 * recipe
    )


def _why_unseen(gemm: Gemm) -> str:
    if gemm.captured:
        return "graphed"
    return "experts" if gemm.groups > 1 or "cudnn" in (gemm.kernel or "") else "hidden"
