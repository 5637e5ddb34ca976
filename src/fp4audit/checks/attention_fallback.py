"""FP8 attention was requested and did not run, or attention is unfused.

A recipe's `fp8_dpa` can be undone without a word by `NVTE_DPA_FP8_RECIPE=F16`, and for the backward
pass by `NVTE_FP8_DPA_BWD=0`. And if Transformer Engine rules out both flash and cuDNN attention, it
multiplies out the whole score matrix, which costs time and memory in the square of the sequence.
FP32 activations always rule them out.

Attention that the script writes out by hand is its own choice and is not flagged.
"""

from fp4audit.audit.model import Audit
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged, Where, quoted_lines

RULE = "attention-fallback"
_LOG_KINDS = ("attention-backend", "attention-disabled")


def check(case: Case) -> Results:
    audit = case.audit
    yield from _unfused(case)
    if not audit.run.is_probed:
        yield Unjudged("needs the recipe that `check` records, to judge FP8 attention")
    if any(r.options.get("fp8_dpa") or r.options.get("fp8_mha") for r in audit.recipes):
        yield from _not_fp8(audit)


def _unfused(case: Case) -> Results:
    audit = case.audit
    unfused = {
        layer.module for layer in audit.layers if layer.type == "te.UnfusedDotProductAttention"
    }
    is_logged = any("UnfusedDotProductAttention backend" in line.text for line in audit.log_lines)
    # With the probe, the measured steps tell; the log also covers warm-up and evaluation.
    if unfused or (is_logged and not audit.run.is_probed):
        gemms = [gemm for gemm in audit.gemms if gemm.module in unfused]
        is_fp32 = gemms and all(gemm.executed in ("fp32", "tf32") for gemm in gemms)
        words = case.stack.words("fp32-activations" if is_fp32 else "unfused-attention")
        yield Finding(
            RULE,
            "attention ran unfused",
            Where.of(gemms),
            cause=(not is_fp32 and _settings(audit, "_ATTN")) or words["text"],
            evidence=quoted_lines(audit, *_LOG_KINDS),
            fix=words["fix"],
        )


def _not_fp8(audit: Audit) -> Results:
    in_fp8 = {(call.rank, call.pass_) for call in audit.attention if call.fp8}
    seen = {(call.rank, call.pass_) for call in audit.attention}
    # Flash attention does not pass through TE's extension; only its kernels' names tell.
    kernels = [kernel for kernel in audit.kernels if kernel.role == "attention"]
    seen |= {(kernel.rank, "fprop") for kernel in kernels}
    in_fp8 |= {(kernel.rank, "fprop") for kernel in kernels if "fp8" in kernel.tags.split()}
    if high := sorted(seen - in_fp8):
        passes = tuple(name for name in ("fprop", "dgrad") if name in {pass_ for _, pass_ in high})
        part = "attention's backward pass" if passes == ("dgrad",) else "attention"
        yield Finding(
            RULE,
            f"{part} ran in 16 bits, but the recipe asks for FP8 attention",
            Where(passes=passes, ranks=tuple(dict.fromkeys(rank for rank, _ in high))),
            cause=_settings(audit, "DPA"),
            evidence=quoted_lines(audit, *_LOG_KINDS),
            fix="unset NVTE_DPA_FP8_RECIPE and NVTE_FP8_DPA_BWD, and run attention in the autocast",
        )


def _settings(audit: Audit, part_of_name: str) -> str | None:
    found = [
        f"{name}={value}" for name, value in audit.run.settings.items() if part_of_name in name
    ]
    return f"the job runs with {', '.join(found)}" if found else None
