"""Joins what each rank saw of a layer into one row."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fp4audit.audit.model import Audit, Gemm, Layer, Previewed
from fp4audit.policy.exemptions import (
    FEW_ROWS,
    FORWARD_ONLY,
    HEAD,
    exemption,
    has_few_rows,
    last_layer,
)
from fp4audit.preview.results import PASSES, PreviewedLayer
from fp4audit.wording import split_index


class LayerOnRank(NamedTuple):
    """A layer on one rank."""

    layer: Layer
    seen: Previewed
    by_design: str | None
    is_grouped: bool


def parts_of(audit: Audit) -> Iterator[LayerOnRank]:
    layers = {(layer.rank, layer.module): layer for layer in audit.layers if layer.kind == "linear"}
    for rank in audit.ranks:
        own = [x for x in audit.previews if x.rank == rank.rank and (x.rank, x.module) in layers]
        most_rows = max((seen.most_rows for seen in own), default=0)
        ran = [layers[seen.rank, seen.module] for seen in own]
        last = last_layer(reversed(ran), ran)
        for seen in own:
            layer = layers[seen.rank, seen.module]
            gemm = Gemm(
                layer.rank, layer.module, "fprop", "", 1, seen.most_rows, groups=seen.groups
            )
            reason = FORWARD_ONLY if seen.forward_only else exemption(layer, layer is last)
            if not reason and has_few_rows(gemm, most_rows):
                reason = FEW_ROWS
            yield LayerOnRank(layer, seen, reason, seen.groups > 1 and layer.type != "nn.Linear")


def loss_unit(parts: list[LayerOnRank]) -> tuple[float, bool]:
    """What to divide an impact by, and whether that makes it a KL divergence.

    It scales with the loss as the impacts do, and both add up over microbatches and ranks.
    """
    judged = [part for part in parts if part.seen.loss_unit]
    heads = [part for part in judged if part.by_design == HEAD]
    ends = heads or [part for part in judged if part.layer.module == judged[-1].layer.module]
    is_in_nats = any(part.layer.maps_to_vocabulary and part.seen.is_of_labels for part in heads)
    return 2 * sum(part.seen.loss_unit for part in ends) or 1, is_in_nats


def rows_of(parts: list[LayerOnRank], unit: float) -> list[PreviewedLayer]:
    by_module: dict[str, list[LayerOnRank]] = defaultdict(list)
    for part in parts:
        by_module[part.layer.module].append(part)
    rows = [_row(own, unit) for own in by_module.values()]
    # In some layers that is healthy, as before an adapter's second half, which starts at zero.
    if not any(part.seen.gradient for part in parts if not part.by_design):
        for row in (row for row in rows if not (row.unjudged or row.by_design)):
            row.impact, row.unjudged = None, "zero"
    # Interleaved stages run their blocks out of order. Any other layer keeps its place.
    stacks: dict[str, int] = {}

    def place(at: int) -> tuple[int, int]:
        stack, block, _ = split_index(rows[at].module)
        return stacks.setdefault(stack, at), block or 0

    return [rows[at] for at in sorted(range(len(rows)), key=place)]


def _row(parts: list[LayerOnRank], unit: float) -> PreviewedLayer:
    layer, seen = parts[0].layer, [part.seen for part in parts]
    inputs, outputs = layer.in_features or 0, layer.out_features or 0
    passes = PASSES[:-1] if layer.frozen else PASSES
    row = PreviewedLayer(
        layer.module,
        seen[0].path_in_stage or layer.module,
        inputs,
        outputs,
        2 * sum(each.tokens for each in seen) * inputs * outputs * len(passes),
        parts[0].is_grouped,
        by_design=parts[0].by_design if all(part.by_design for part in parts) else None,
    )
    missed = [each for each in seen if not each.seen_tokens and each.tokens]
    if missed or not any(each.seen_tokens for each in seen):
        row.unjudged = next((each.unseen for each in missed if each.unseen), "no-gradient")
        return row
    # The tokens that were not looked at count by the size of their gradients.
    row.impact = (
        sum(s.impact * s.gradient / s.seen_gradient for s in seen if s.seen_gradient) / unit
    )
    for pass_ in passes:
        sizes = (each.errors[pass_] for each in seen if each.seen_tokens)
        error, exact = map(sum, zip(*sizes, strict=True))
        row.errors[pass_] = math.sqrt(error / exact) if 0 < exact < math.inf else None
    return row
