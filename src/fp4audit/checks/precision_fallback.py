"""A GEMM ran above its requested precision.

FP4 that runs as FP8 or BF16, and FP8 that runs as BF16, train without a word and without the
speedup. Transformer Engine never lowers its sights by itself, so the cause is in the job: a layer
outside the autocast or never converted, a model left in eval mode, a recipe lost or replaced, a
backward override, a recomputation or graph capture outside the recipe, or an emulated format. The
finding names which.

The request is `--expect` or the settings' `expect`, else the framework's config, else the lowest
precision of any recipe, quantized weight or converted layer in the run. The precision map and a
framework's setting for single layers refine it. `fp8` is met by any 8-bit float GEMM; `mxfp8` and
`nvfp4` only by themselves.

Every step after warm-up counts. A pass that changed its precision is reported with the step,
counted from 1. In the steps after the trace has ended, the operands' types stand in for the
kernels.

The first `start_share` of a model's numbered blocks, rounded down, and the last `tail_share`,
rounded up, may run in BF16 or MXFP8, as they do in NVFP4 pretraining.

GEMMs with no known layer, which is all of them in a trace made without `check`, are judged by
their share of each process's GEMM work. Up to `pass_share` above the request passes, which leaves
room for an output head. Over `fail_share` fails. In between, a head cannot be told from a
fallback, and the verdict is inconclusive, unless `check` saw the head and a weight went unused.
It is also inconclusive if a trace's [labels](../traces.md#labelled-blocks) put such work in the
model's blocks, however little. `--allow-high-precision` replaces all of this; no waiver applies to
these GEMMs.
"""

import math
from collections import defaultdict
from dataclasses import replace

from fp4audit.audit.model import Audit, Gap, Gemm
from fp4audit.figures.costs import by_layer, by_rank, work_shares
from fp4audit.figures.fallback_cost import fallback_cost
from fp4audit.policy.exemptions import HEAD
from fp4audit.policy.intent import Intent
from fp4audit.policy.labels import high_in_blocks
from fp4audit.policy.settings import Waiver
from fp4audit.readers.cublaslt_log import quote_kind
from fp4audit.verdict.case import Case
from fp4audit.verdict.causes import cause_of, filter_without
from fp4audit.verdict.finding import Finding, Results, Where, first_step, quoted_lines, since
from fp4audit.wording import count, fold, short_kernel, some, spans

RULE = "precision-fallback"


def check(case: Case) -> Results:
    if case.audit.run.is_probed:
        yield from _by_cause(case)
    yield from _by_share(case)


def _by_cause(case: Case) -> Results:
    audit, settings, intent = case.audit, case.settings, case.intent
    groups: dict[tuple[str, str, str, Waiver | None], list[Gemm]] = defaultdict(list)
    for _, module, short in by_layer(intent.departures.fallbacks):
        for gemm in short:
            # What sent a layer's Fprop high sent its other passes there too.
            origin = next(
                (g for g in short if g.pass_ == "fprop" and g.executed == gemm.executed), gemm
            )
            cause = cause_of(origin, intent.layer_of(gemm), case.stack)
            waiver = settings.waiver_of(RULE, module, gemm.pass_)
            groups[cause, gemm.executed, intent.of(gemm).precision or "", waiver].append(gemm)
    for (cause, executed, requested, _), gemms in groups.items():
        where, words = Where.of(gemms), case.stack.words(cause)
        facts = _facts(case, gemms, where, requested)
        lost_us, cost = fallback_cost(audit, gemms, requested, case.timed_steps)
        # A recomputation must repeat its forward pass, so a recipe that it lost is never a plan.
        offer = [] if cause == "recomputed" else [case.waiver_advice.offer(RULE, where)]
        yield Finding(
            RULE,
            f"{count(len(where.modules), 'linear layer')} ran in {executed.upper()}"
            f"{since(gemms)}, but {requested.upper()} was requested",
            where,
            cause=words["text"].format(**facts),
            evidence=_evidence(audit, gemms, intent),
            cost=cost,
            fix="\n".join([words["fix"].format(**facts), *offer]),
            brief_fix=words["brief_fix"].format(**facts),
            step=first_step(gemms),
            lost_us=lost_us,
        )


def _facts(case: Case, gemms: list[Gemm], where: Where, requested: str) -> dict[str, str]:
    intent, formats = case.intent, case.stack.terms.formats

    def listed(values: list[str | None], otherwise: str) -> str:
        return some(filter(None, values)) or otherwise

    return {
        "format": formats.get(requested) or formats.get("fp8", requested),
        "filter": filter_without(case.stack, where.modules),
        "call": listed([gemm.source for gemm in gemms], "a line inside a library"),
        "autocast": listed([gemm.autocast_source for gemm in gemms], "a line inside a library"),
        "recipe": listed([gemm.recipe for gemm in gemms], "recipe"),
        "override": listed([gemm.backward_override for gemm in gemms], "set"),
        "type": listed([layer.type for layer in map(intent.layer_of, gemms) if layer], "matmul"),
    }


def _evidence(audit: Audit, gemms: list[Gemm], intent: Intent) -> tuple[str, ...]:
    first = gemms[0]
    executed = some((short_kernel(gemm.kernel) for gemm in gemms), 1)
    if first.untraced:
        executed = "an untraced kernel (the operands' type stands in)"
    elif first.inferred:
        executed += " (its name shows no type; the operands' stands in)"
    kind = quote_kind(first.executed, first.m, first.k, first.n)
    logged = [f"cuBLASLt: {line.text}" for line in audit.log_lines if line.kind == kind]
    return (
        f"requested by {intent.of(first).asked_by}",
        f"dispatched with {some(gemm.operands or 'unknown' for gemm in gemms)} operands",
        f"executed as {executed}",
        *logged[:1],
        *quoted_lines(audit, "dequantized-weights", "recipe-changed"),
    )


def _by_share(case: Case) -> Results:
    audit, settings, intent = case.audit, case.settings, case.intent
    limits = settings.of(RULE)
    passes, fails = limits["pass_share"], limits["fail_share"]
    if settings.allow_high_precision is not None:
        passes = fails = settings.allow_high_precision / 100
    has_layers = audit.run.is_probed
    reads_labels = not has_layers and settings.allow_high_precision is None
    # Beside a known head and a weight that no known GEMM used, the doubt is settled.
    if audit.unused_weights and any(intent.of(g).exempt == HEAD for g in intent.departures.exempt):
        fails = passes
    failing: list[Gemm] = []
    shares: dict[int, float] = {}
    in_blocks: dict[int, dict[str, float]] = {}

    def is_stray(gemm: Gemm) -> bool:
        return not (has_layers and (gemm.module or gemm.lost_its_layer))

    for rank in by_rank(filter(is_stray, intent.departures.fallbacks)):
        gemms = case.by_rank[rank]
        high = [
            (gemm, share)
            for gemm, share in zip(gemms, work_shares(gemms), strict=True)
            if is_stray(gemm) and intent.is_fallback(gemm)
        ]
        shares[rank] = sum(share for _, share in high)
        if shares[rank] > fails:
            failing += [gemm for gemm, _ in sorted(high, key=lambda pair: -pair[1])]
        elif reads_labels and (labels := high_in_blocks(gemms, intent.is_fallback)):
            in_blocks[rank] = labels
    requested = (intent.default.precision or "").upper()
    advice = "state what is meant with --allow-high-precision PERCENT"
    advice = advice if has_layers else f"run `fp4audit check` to name the layers, or {advice}"
    if failing:
        where, kernels = Where.of(failing), some((short_kernel(g.kernel) for g in failing), 2)
        yield Finding(
            RULE,
            f"{max(shares.values()):.0%} of GEMM work ran in "
            f"{some(gemm.executed.upper() for gemm in failing)}, but {requested} was requested",
            # Naming only the passes that are known would suggest that the others ran low.
            replace(where, passes=()) if "unknown" in where.passes else where,
            cause=f"more than the {fails:.0%} that is allowed for GEMMs of no known layer",
            evidence=(
                f"requested by {intent.default.asked_by}",
                *([f"executed as {kernels}"] if failing[0].kernel else []),
                *quoted_lines(audit, "dequantized-weights", "recipe-changed"),
            ),
            fix=advice,
        )
    if in_blocks:
        most = max(sum(labels.values()) for labels in in_blocks.values())
        names = some(fold(name for labels in in_blocks.values() for name in labels))
        allowance = math.floor(100 * max(shares[rank] for rank in in_blocks)) + 1
        yield Gap(
            f"{most:.1%} of GEMM work on rank {spans(in_blocks)} ran above {requested} in the "
            f"model's blocks, so it is no output head: {names}.",
            "Run `fp4audit check` to find the cause, or if this is meant, pass "
            f"`--allow-high-precision {allowance}`.",
        )
    unsettled = {rank: share for rank, share in shares.items() if rank not in in_blocks}
    if doubtful := {rank: share for rank, share in unsettled.items() if passes < share <= fails}:
        yield Gap(
            f"{max(doubtful.values()):.0%} of GEMM work on rank {spans(doubtful)} ran above "
            f"{requested} in no known layer: an output head cannot be told from a fallback.",
            f"To settle it, {advice}.",
        )
