"""Unchanged weights are quantized again in each microbatch.

With gradient accumulation a weight changes once a step, so one cast is enough. Transformer Engine
keeps the quantized copy only if it is told which microbatch is the first.

The rule fires if a Transformer Engine layer's Fprop casts its weight more than
`max_casts_per_step` times a step. Casts for recomputation are a memory trade-off and do not count.

A layer that runs more often than there are backward passes gets other advice. Under
`fuse_wgrad_accumulation`, a call that is told it is the first overwrites `main_grad`. Its backward
pass comes after those of the layer's later calls, so their gradients would be lost.
"""

from collections import Counter, defaultdict

from fp4audit.audit.model import Gemm
from fp4audit.probe.events import INSPECTED, MEASURED
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where
from fp4audit.wording import count

RULE = "repeated-weight-cast"
NEEDS = ("probe",)
_OF_OPS, _OF_REUSE = "weight-casts-of-ops", "weight-casts-of-reuse"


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
    microbatches: Counter[int] = Counter()
    # A look of `watch` counts its GEMMs in the step that it inspects.
    phase = MEASURED if any(step.phase == MEASURED for step in case.audit.steps) else INSPECTED
    for step in (step for step in case.audit.steps if step.phase == phase):
        microbatches[step.rank] += step.backward_passes or 0
    by_topic: dict[str, list[Gemm]] = defaultdict(list)
    for gemm in repeated:
        layer = case.intent.layer_of(gemm)
        if layer and layer.type == "te.BasicLinear":
            by_topic[_OF_OPS].append(gemm)
        else:
            is_reused = 0 < microbatches[gemm.rank] < gemm.calls
            by_topic[_OF_REUSE if is_reused else "weight-casts"].append(gemm)
    for topic, gemms in by_topic.items():
        where, first, words = Where.of(gemms), gemms[0], case.stack.words(topic)
        if topic == _OF_REUSE:  # weights that are stored quantized need no flag
            stored = case.stack.words(_OF_OPS)["fix"]
            words = words | {key: words[key].format(stored=stored) for key in ("fix", "brief_fix")}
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
