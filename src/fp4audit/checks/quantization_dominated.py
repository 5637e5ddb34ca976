"""Quantization takes about as long as the GEMMs that it feeds, or leaves no gain over BF16.

A GEMM's time grows with tokens x inputs x outputs and its casts only with the sizes of its
operands, so narrow layers can lose more to quantization than they gain.

A layer is flagged if its casts take `max_quantize_to_gemm` of its GEMMs' time, or if its net
speedup over BF16 is below `min_speedup`, and if the casts of all such layers together take
`min_step_share` of the GPU's busy time. The speedup is *measured* where `check` timed the same
shapes in BF16. Otherwise it is *estimated* from the nominal rate, which flatters it. A layer
whose GEMMs run beside communication is judged by its casts alone.

torchao's casts are slow even for wide layers until `torch.compile` fuses them; the finding says so.
The compiler shares casts among layers and fuses them with other work, so compiled layers are judged
only together, by `min_speedup`.

Each cast is counted once, for the pass that launches it: the input's and the weight's for Fprop,
and the gradient's for Dgrad, although Wgrad uses them too. A cast that is fused into a norm or an
activation cannot be told from that work and is not counted, so the figure is a lower bound.

Costs outside the layers are flagged too, if they take `max_outside_to_gain` of what the layers gain
and `min_outside_share` of the busy time: casts in the optimizer, for attention or for a gather,
amax updates and reductions, and the wait for the casts' launches, unless `host-bound` reports that.
"""

from collections import defaultdict

from fp4audit.figures.costs import LayerCost, layer_costs
from fp4audit.figures.whole_step import WholeStep
from fp4audit.precision import is_low
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.wording import count, duration, fold

RULE = "quantization-dominated"
NEEDS = ("timing",)
TIMED = True


def check(case: Case) -> Results:
    step = case.whole_step
    if not case.stack.has_compiled_casts:
        yield from _in_layers(case)
    elif isinstance(step, WholeStep):
        yield from _in_compiled_layers(case, step)
    else:
        yield step
    if isinstance(step, WholeStep):
        yield from _outside_layers(case, step)


def _in_compiled_layers(case: Case, step: WholeStep) -> Results:
    limits, casts_us = case.settings.of(RULE), step.casts_us.expected
    if not step.low_gemm_us or casts_us < limits["min_step_share"] * step.pace.busy_us:
        return
    speedup = (step.low_gemm_us + step.saved_us.expected) / (step.low_gemm_us + casts_us)
    if speedup < limits["min_speedup"]:
        words = case.stack.words("held-back-by-casts")
        yield Finding(
            RULE,
            "quantization eats the gain of the compiled layers",
            Where.of(gemm for gemm in case.by_rank[step.rank.rank] if is_low(gemm.executed)),
            cause=case.stack.words("small-gemms")["text"],
            evidence=(f"together they run at {speedup:.2f}x BF16 (estimated)",),
            fix=words["fix"],
            brief_fix=words["brief_fix"],
            lost_us=casts_us,
        )


def _outside_layers(case: Case, step: WholeStep) -> Results:
    limits, pace = case.settings.of(RULE), step.pace
    gain_us = step.saved_us.expected - step.layer_casts_us
    in_optimizer_us = sum(each.us for each in step.kernels if each.is_cast_in_optimizer)
    all_casts_us = sum(each.us for each in step.kernels if each.role == "quantization")
    costs = {
        "optimizer-casts": in_optimizer_us,
        "loose-casts": max(all_casts_us - in_optimizer_us - step.layer_casts_us, 0.0),
        "scale-reductions": step.scales_us,
        "cast-launches": 0.0 if pace.is_host_bound else step.launches_us.expected,
    }
    least_us = max(
        limits["max_outside_to_gain"] * gain_us, limits["min_outside_share"] * pace.busy_us
    )
    if gain_us > 0 and (outside_us := sum(costs.values())) >= least_us:
        words = case.stack.words(max(costs, key=costs.__getitem__))
        yield Finding(
            RULE,
            f"quantization outside the layers takes {duration(outside_us)}"
            f"{' of' if outside_us <= gain_us else ', more than'} the "
            f"{duration(gain_us)} that they gain in a step",
            Where(ranks=(step.rank.rank,)),
            cause=words["text"],
            fix=words["fix"],
            brief_fix=words["brief_fix"],
            lost_us=outside_us,
        )


def _in_layers(case: Case) -> Results:
    limits, steps = case.settings.of(RULE), case.timed_steps
    busy = {rank.rank: rank.step_busy_us for rank in case.audit.ranks if rank.rank in steps}
    by_rank: dict[int, list[LayerCost]] = defaultdict(list)
    for cost in layer_costs(case.by_layer, steps, case.audit.run.gpu):
        is_dominated = cost.quantize_us >= limits["max_quantize_to_gemm"] * cost.gemm_us
        if is_dominated or (cost.speedup < limits["min_speedup"] and not cost.is_overlapped):
            by_rank[cost.rank].append(cost)
    casts = {rank: sum(cost.quantize_us for cost in costs) for rank, costs in by_rank.items()}
    ranks = [rank for rank in by_rank if casts[rank] >= limits["min_step_share"] * busy[rank]]
    if not ranks:
        return
    worst = max(ranks, key=casts.__getitem__)
    where = Where.of(gemm for rank in ranks for cost in by_rank[rank] for gemm in cost.gemms)
    words = case.stack.words("eager-casts" if case.stack.has_eager_casts else "small-gemms")
    yield Finding(
        RULE,
        f"quantization eats the gain in {count(len(where.modules), 'layer')}",
        where,
        cause=words["text"],
        evidence=_evidence(by_rank[worst]),
        cost=f"these layers' casts take {casts[worst] / busy[worst]:.0%} of the kernels' time",
        fix=words["fix"],
        brief_fix=words["brief_fix"],
        lost_us=casts[worst],
    )


def _evidence(costs: list[LayerCost]) -> tuple[str, ...]:
    by_shape: dict[tuple[int | None, ...], list[LayerCost]] = defaultdict(list)
    for cost in sorted(costs, key=lambda cost: cost.speedup):
        by_shape[cost.gemms[0].forward_shape[1:]].append(cost)
    return tuple(
        f"{fold(cost.module for cost in alike)[0]} ({inputs} -> {outputs}): "
        f"{duration(alike[0].quantize_us)} of casts beside {duration(alike[0].gemm_us)} of GEMMs, "
        f"{alike[0].speedup:.2f}x BF16 ({alike[0].basis})"
        for (inputs, outputs), alike in list(by_shape.items())[:4]
    )
