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
    # The look during warm-up stands in where the job ended, or went NaN, before the inspected step.
    looks = _looks(record, layers, in_warmup=not has_inspected)
    if _ends_in_nan(record):
        for key, early in _looks(record, layers, in_warmup=True).items():
            is_lost = all(_obstacle(record, look) == "no-signal" for look in looks.get(key, []))
            if is_lost and not all(_obstacle(record, look) for look in early):
                looks[key] = early
    linear = {layer.module for layer in layers.values() if layer.kind == "linear"}
    does_more = {module for (module, _), own in looks.items() if any(map(_does_more, own))}
    # A hand-written layer may work out a Wgrad that nobody takes.
    discarded = {(layer.module, "wgrad") for layer in layers.values() if layer.frozen}
    # The inspected step cannot show how a layer did before it fell back.
    fallen = {
        (g.module or "", g.base_pass) for g in gemms if g.since_step and not is_low(g.dispatched)
    }
    discarded |= fallen - looks.keys()
    rows, rank = {}, record.rank
    for gemm in gemms:
        module, pass_ = key = gemm.module or "", gemm.base_pass
        if module in linear and pass_ in OPERANDS and is_low(gemm.dispatched):
            if module in does_more:
                rows[key] = Numbers(gemm.rank, *key, "not-a-product")
            elif own := looks.get(key):
                rows[key] = _with_share(_worst(record, rank, module, own), own)
            else:
                rows[key] = Numbers(
                    gemm.rank, *key, _why_unseen(gemm) if has_inspected else "short"
                )
    for key, seen in looks.items():
        if key[0] not in linear or any(look.unjudged == events.CUT for look in seen):
            rows[key] = _worst(record, rank, key[0], seen)
    for row in rows.values():
        settle(row, looks)
    return [row for key, row in rows.items() if key not in discarded]


def accumulations(record: ProcessRecord, layers: dict[int, Layer]) -> list[Accumulation]:
    rows = []
    for each in record.of(events.Accumulation):
        if layer := layers.get(each.layer):
            figures: dict[str, Any] = {name: each.figures.get(name) for name in _OF_SUMS}
            figures["overwrites"], calls = "overwrites" in each.figures, each.figures.get("calls")
            rows.append(Accumulation(layer.rank, layer.module, int(calls or 1), **figures))
    return rows


def weights(record: ProcessRecord, layers: dict[int, Layer]) -> list[Weights]:
    looks = [dict(vars(each)) for each in record.of(events.Weights) if each.layer in layers]
    rank = record.rank
    return [Weights(rank, layers[look.pop("layer")].module, **look) for look in looks]


def updates(record: ProcessRecord, layers: dict[int, Layer]) -> list[Update]:
    return [
        Update(
            layer.rank,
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


def _looks(
    record: ProcessRecord, layers: dict[int, Layer], *, in_warmup: bool
) -> dict[tuple[str, str], list[events.Numbers]]:
    looks = defaultdict(list)
    for look in record.of(events.Numbers):
        if look.layer in layers and (record.window_of(look) == 1) == in_warmup:
            looks[layers[look.layer].module, look.pass_].append(look)
    return looks


def _ends_in_nan(record: ProcessRecord) -> bool:
    """With two such losses `dead-gradients` fails the job, so an early look cannot pass it."""
    if record.of(events.Rehearsing):  # where that rule is not judged
        return False
    losses = [each.loss for each in record.of(events.Timing) if each.loss is not None]
    return sum(map(math.isnan, losses[-2:])) == 2


def _worst(record: ProcessRecord, rank: int, module: str, looks: list[events.Numbers]) -> Numbers:
    """The row of the call, or group, whose error is furthest beyond its recipe's."""
    judged = [look for look in looks if not _obstacle(record, look)]
    look = max(judged, key=_excess) if judged else looks[0]
    key, window = (rank, module, look.pass_), record.window_of(look)
    if not judged:
        return Numbers(*key, _obstacle(record, look), window=window)
    figures: dict[str, Any] = {name: x for name, x in look.figures.items() if name in _FIGURES}
    figures["error"] = _error(look)
    # Equal rows of an input are padding. Those of a gradient may all be real tokens.
    if look.pass_ == "fprop" and "left_lost_apart" in look.figures:
        figures["left_lost"] = look.figures["left_lost_apart"]
    # Wgrad sums over tokens, and those that a model has learnt add next to nothing.
    if look.pass_ == "wgrad" and "left_flushed_material" in look.figures:
        figures["left_flushed"] = look.figures["left_flushed_material"]
    return Numbers(*key, window=window, lone_hadamard="lone_hadamard" in look.figures, **figures)


def _obstacle(record: ProcessRecord, look: events.Numbers) -> str | None:
    if look.unjudged or not look.figures.get("size") or look.figures.get("recipe_error") is None:
        return look.unjudged or "no-signal"
    return "short" if record.window_of(look) == 1 and _has_early_scale(look) else None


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


def _error(look: events.Numbers) -> float:
    return math.inf if (error := look.figures.get("error")) is None else error


def _excess(look: events.Numbers) -> float:
    return _error(look) - (look.figures["recipe_error"] or 0)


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
