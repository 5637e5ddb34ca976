"""Layers that ran alike, folded into rows: the figures behind every table and chart of layers."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from fp4audit.audit.model import PASSES, Gemm
from fp4audit.figures.costs import LayerCost, layer_costs
from fp4audit.render.document import Table, TableRow, Tag
from fp4audit.render.marks import Mark, Marks, precision_name, tone, urgency
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration, fold, short_kernel, spans, split_index

_LOOKS = attrgetter("module", "pass_", "executed", "m", "k", "n")


@dataclass(frozen=True)
class PassTimes:
    """One pass of a group in one precision. Times are the median for one call."""

    example: Gemm
    mark: Mark | None
    gemm_us: float | None
    quantize_us: float

    @property
    def tag(self) -> Tag:
        gemm, mark = self.example, self.mark
        name = (mark.sign if mark else "") + precision_name(gemm)
        time = duration(self.gemm_us) if self.gemm_us else ""
        return Tag(name, tone(gemm.executed, mark), time, short_kernel(gemm.kernel))


@dataclass(frozen=True)
class Gain:
    """The median layer's time in its quantized passes, for one step."""

    gemm_us: float
    quantize_us: float
    bf16_us: float
    speedup: float
    measured: bool

    @property
    def text(self) -> str:
        return f"{'' if self.measured else '~'}{self.speedup:.2f}x"


@dataclass
class LayerGroup:
    """Layers that ran alike."""

    modules: list[str]
    passes: dict[str, list[PassTimes]]
    gain: Gain | None
    on_ranks: str  # empty unless other ranks ran these layers in another way

    @cached_property
    def name(self) -> str:
        return fold(self.modules)[0]

    @property
    def label(self) -> str:
        return self.name + self.on_ranks

    @property
    def ran(self) -> list[PassTimes]:
        return [ran for alike in self.passes.values() for ran in alike]

    @property
    def gemm_us(self) -> float:
        return len(self.modules) * sum(ran.gemm_us or 0 for ran in self.ran)


def layer_table(groups: list[LayerGroup]) -> Table:
    passes = [name for name in PASSES if any(name in group.passes for group in groups)]
    is_timed = any(ran.gemm_us for group in groups for ran in group.ran)
    longest_us = max((group.gemm_us for group in groups), default=0) or 1
    return Table(
        ["Layer", *map(str.title, passes), "Casts", "vs BF16"],
        [_row(group, passes, group.gemm_us / (2 * longest_us)) for group in groups],
        details_key="times are for one call" if is_timed else "",
        terminal_rows=14,
    )


def _row(group: LayerGroup, passes: list[str], weight: float) -> TableRow:
    """`weight` is below 1, and so decides only among rows whose marks are as urgent."""
    gain, tags = group.gain, [[ran.tag for ran in group.passes.get(name, [])] for name in passes]
    key = {
        "casts are for one step": gain,
        **{f"{ran.mark.sign} {ran.mark.name}": True for ran in group.ran if ran.mark},
        "~ estimated": gain and not gain.measured,
        "? from the operands": any(ran.example.inferred for ran in group.ran),
    }
    parent, _, leaf = group.name.rpartition(".")
    return TableRow(
        group.label,
        [*tags, *((duration(gain.quantize_us), gain.text) if gain else ("", ""))],
        urgency=max(urgency(ran.mark) for ran in group.ran) + weight,
        split_label=(parent + group.on_ranks, f".{leaf}") if parent else None,
        key=[entry for entry, applies in key.items() if applies],
    )


def layer_groups(
    report: Report, marks: Marks, apart: Callable[[str], Hashable]
) -> list[LayerGroup]:
    """Groups the layers that ran alike, unless `apart` differs for them."""
    # The layers that ran in each way, with the GEMMs of the first rank that ran them so.
    examples: dict[Hashable, list[Gemm]] = {}
    ranks: dict[Hashable, list[int]] = defaultdict(list)
    groups: dict[Hashable, list[Hashable]] = defaultdict(list)
    replicas: dict[Hashable, list[int]] = {}
    for rank, module, gemms in report.by_layer:
        looks = (module in marks.modules and (rank,), *map(_LOOKS, gemms))
        if (alike := replicas.get(looks)) is None:
            # A recomputation that runs like the Fprop does not set its block apart.
            way = frozenset(
                (g.base_pass, g.executed, g.forward_shape[1:], marks.of(g)) for g in gemms
            )
            if examples.setdefault((module, way), gemms) is gemms:
                head, index, tail = split_index(module)
                groups[head, index is None, tail, way, apart(module)].append((module, way))
            alike = replicas[looks] = ranks[module, way]
        alike.append(rank)
    shown = ((gemms[0].rank, gemms[0].module or "", gemms) for gemms in examples.values())
    steps = {} if report.stack.has_compiled_casts else report.timed_steps
    timed = layer_costs(shown, steps, report.audit.run.gpu)
    costs = {(cost.rank, cost.module): cost for cost in timed}
    ways = Counter(gemms[0].module for gemms in examples.values())
    rows = []
    for keys in groups.values():
        layers = [(examples[key][0].rank, examples[key][0].module or "") for key in keys]
        own_ranks = {rank for key in keys for rank in ranks[key]}
        is_split = any(ways[module] > 1 for _, module in layers)
        is_partial = is_split and len(own_ranks) < len(report.audit.ranks)
        rows.append(
            LayerGroup(
                [module for _, module in layers],
                _passes((gemm for key in keys for gemm in examples[key]), marks),
                _gain([costs[layer] for layer in layers if layer in costs]),
                f" on rank {spans(own_ranks, 3)}" if is_partial else "",
            )
        )
    return rows


def _passes(gemms: Iterable[Gemm], marks: Marks) -> dict[str, list[PassTimes]]:
    groups: dict[tuple[str, str], list[Gemm]] = defaultdict(list)
    for gemm in gemms:
        groups[gemm.pass_, gemm.executed].append(gemm)
    passes: dict[str, list[PassTimes]] = {}
    for (pass_, _), alike in groups.items():
        times = [gemm.gemm_us for gemm in alike if gemm.gemm_us]
        casts = statistics.median(gemm.quantize_us or 0 for gemm in alike)
        ran = PassTimes(
            alike[0], marks.of(alike[0]), statistics.median(times) if times else None, casts
        )
        passes.setdefault(pass_, []).append(ran)
    return passes


def _gain(costs: list[LayerCost]) -> Gain | None:
    if not costs:
        return None
    # One real layer, so that its times and its speedup agree.
    middle = sorted(costs, key=lambda cost: cost.speedup)[len(costs) // 2]
    measured = all(cost.measured for cost in costs)
    return Gain(middle.gemm_us, middle.quantize_us, middle.bf16_us, middle.speedup, measured)
