"""Unchanged weights are quantized again in each microbatch.

With gradient accumulation a weight changes once a step, so one cast is enough. Transformer Engine
keeps the quantized copy only if it is told which microbatch is the first.

The rule fires if a Transformer Engine layer's Fprop casts its weight more than
`max_casts_per_step` times a step. Casts for recomputation are a memory trade-off and do not count.
"""

from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.wording import count

RULE = "repeated-weight-cast"
NEEDS = ("probe",)


def check(case: Case) -> Results:
    limit = case.settings.of(RULE)["max_casts_per_step"]
    steps = {rank.rank: rank.steps for rank in case.audit.ranks if rank.steps}
    repeated = [
        gemm
        for gemm in case.audit.gemms
        if gemm.pass_ == "fprop" and gemm.backend == "te" and gemm.rank in steps
        if not gemm.forward_only
        if gemm.weight_casts > limit * steps[gemm.rank]
    ]
    if repeated:
        where, first = Where.of(repeated), repeated[0]
        layer = case.intent.layer_of(first)
        is_op = layer and layer.type == "te.BasicLinear"
        words = case.stack.words("weight-casts-of-ops" if is_op else "weight-casts")
        yield Finding(
            RULE,
            f"{count(len(where.modules), 'layer')} quantized the same weight "
            f"{first.weight_casts / steps[first.rank]:g} times a step",
            where,
            cause=words["text"],
            evidence=(
                f"{first.module}: {first.weight_casts} weight casts in {steps[first.rank]} steps",
            ),
            fix=words["fix"],
            brief_fix=words["brief_fix"],
        )
