"""Quantized layers put out FP32, so what runs between them moves twice the bytes of BF16.

A model that is built in FP32 and given no autocast still runs its GEMMs in low precision. But its
norms, activations and casts read and write 32 bits, and it keeps such tensors for the backward
pass.

The rule fires if most of the quantized layers do so in Fprop. An output head's FP32 logits do not
count, nor do the gradients of weights. Where FP32 makes attention run unfused,
`attention-fallback` says so instead.
"""

from fp4audit.precision import is_low
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where
from fp4audit.wording import count

RULE = "fp32-activations"
NEEDS = ("probe", "gemms.output_type")


def check(case: Case) -> Results:
    audit, intent = case.audit, case.intent
    forward = (gemm for gemm in audit.gemms if gemm.pass_ == "fprop" and gemm.module)
    low = [gemm for gemm in forward if is_low(gemm.executed) and not intent.is_head(gemm)]
    known = [gemm for gemm in low if gemm.output_type]
    wide = [gemm for gemm in known if gemm.output_type == "fp32"]
    is_unfused = any(layer.type == "te.UnfusedDotProductAttention" for layer in audit.layers)
    if low and not known:
        yield Unjudged("the types that the quantized layers put out were not recorded")
    elif 2 * len(wide) > len(known) and not is_unfused:
        where = Where.of(wide)
        yield Finding(
            RULE,
            f"FP32 activations around {count(len(where.modules), 'quantized layer')}",
            where,
            fix=case.stack.words("fp32-activations")["fix"],
        )
