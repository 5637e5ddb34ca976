"""GEMMs that run in high precision on purpose.

The output head, routers, products of two activations (as in attention) and the optimizer's matmuls
stay high in every published recipe. So do GEMMs too small in some dimension for quantization to be
possible or to pay: a misaligned narrow layer, a low-rank adapter, a layer that sees a few rows.

In a job that trains, so do passes that no backward pass follows: evaluation, rollouts, and a model
that is frozen whole. A frozen layer that gradients flow through is trained with, and is not exempt.

What a framework does on purpose counts too, such as Megatron's `first_last_layers_bf16`, torchao's
`rowwise_with_gw_hp` and the BF16 tail of torchtitan's NVFP4 recipes.

A head is the last linear layer if it maps to the vocabulary or to the classes of a cross entropy,
or a layer named like one. No layer inside a block is one. A single layer between the last block and
the head is part of it if the two make up one module, as in BERT, or if its name says so. A router
narrows to the number of experts beside it, or narrows and is named like one. Names and sizes are in
`rules/layers.toml`. Nothing else is exempt: a name filter, `enabled=False` and a layer outside the
autocast are how real faults come about.
"""

from collections import defaultdict

from fp4audit.audit.model import Gemm
from fp4audit.precision import UNKNOWN, is_low
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where, quoted_lines
from fp4audit.wording import some

RULE = "high-precision-by-design"


def check(case: Case) -> Results:
    audit = case.audit
    intent = case.intent
    if not is_low(intent.default.precision):
        return
    by_reason: dict[str, list[Gemm]] = defaultdict(list)
    for gemm in intent.departures.exempt:
        if gemm.executed != UNKNOWN and (reason := intent.of(gemm).exempt):
            by_reason[reason].append(gemm)
    for reason, gemms in by_reason.items():
        precisions = some(gemm.executed.upper() for gemm in gemms)
        yield Finding(RULE, f"{reason}: {precisions}", Where.of(gemms))
    if audit.attention and not any(call.fp8 or call.requested for call in audit.attention):
        yield Finding(
            RULE,
            "attention: not quantized, as the recipe has no fp8_dpa",
            Where(ranks=tuple(sorted({call.rank for call in audit.attention}))),
            evidence=quoted_lines(audit, "attention-backend")[-1:],
        )
