"""Ranks ran one module in different precisions.

Replicas that disagree compute different gradients for the same weights, and the slowest sets the
pace. The usual causes are an environment variable or a library version that differs between nodes,
and a condition on the rank.

Only ranks that hold a module of the same name and shape, asked to run in the same precision, are
compared. Pipeline stages that hold different layers are no mismatch, even under one name.
"""

from collections import defaultdict

from fp4audit.audit.model import Gemm
from fp4audit.precision import UNKNOWN
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.wording import count, spans

RULE = "rank-mismatch"
Split = tuple[tuple[str, tuple[int, ...]], ...]


def check(case: Case) -> Results:
    audit = case.audit
    if len(audit.ranks) < 2:
        return
    if unjudged := case.lacks("probe"):
        yield unjudged
        return
    intent = case.intent
    replicas: dict[tuple[object, ...], dict[str, list[Gemm]]] = defaultdict(
        lambda: defaultdict(list)
    )
    commonest = next(iter(case.precision_shares), None)
    varied = {gemm.module for gemm in audit.gemms if gemm.executed != commonest}
    for _, module, gemms in (layer for layer in case.by_layer if layer[1] in varied):
        layer = intent.layer_of(gemms[0])
        kind = (layer.declared, layer.stage) if layer else None
        for gemm in gemms:
            if gemm.executed != UNKNOWN and not gemm.forward_only:
                replicas[module, gemm.pass_, gemm.forward_shape[1:], kind][gemm.executed].append(
                    gemm
                )
    by_split: dict[Split, list[Gemm]] = defaultdict(list)
    for by_precision in replicas.values():
        if len(by_precision) < 2:
            continue
        ranks = {
            p: tuple(sorted({gemm.rank for gemm in gemms})) for p, gemms in by_precision.items()
        }
        # A module that all ranks run in the same two precisions is no disagreement.
        if len(set(ranks.values())) > 1:
            by_split[tuple(sorted(ranks.items()))] += (
                g for gemms in by_precision.values() for g in gemms
            )
    for split, gemms in by_split.items():
        where = Where.of(gemms)
        yield Finding(
            RULE,
            f"ranks ran {count(len(where.modules), 'layer')} in different precisions",
            where,
            evidence=tuple(
                f"{precision.upper()} on rank {spans(ranks, 8)}" for precision, ranks in split
            ),
            fix="give every rank the same recipe, NVTE_* variables and library versions",
        )
