"""A GEMM that was meant to stay high ran low.

Layers are kept high because quantizing them harms training, so this costs accuracy where a
fallback costs time. The usual causes are an autocast that grew to enclose the layer, a name filter
that no longer matches after a renaming, and a conversion that takes every linear layer.

A layer is meant to stay high if the precision map gives it `bf16` or wider, or if a framework
setting does, such as Megatron's `first_last_layers_bf16` and `fp8_wgrad`. With `heads_and_routers`,
so are the output head and routers. The rule also fires for FP4 where FP8 or MXFP8 was requested,
and for any low precision under `--expect bf16`.
"""

from collections import defaultdict

from fp4audit.audit.model import Gemm, Layer
from fp4audit.policy.settings import Waiver
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where, first_step, since
from fp4audit.wording import count, short_kernel, some, split_index

RULE = "unexpected-quantization"


def check(case: Case) -> Results:
    intent, advice = case.intent, case.waiver_advice
    groups: dict[tuple[str, str, bool, Waiver | None], list[Gemm]] = defaultdict(list)
    for gemm in intent.departures.overquantized:
        is_named = gemm.module is not None and case.audit.run.is_probed
        waiver = case.settings.waiver_of(RULE, gemm.module or "", gemm.pass_) if is_named else None
        groups[gemm.executed, intent.of(gemm).precision or "", is_named, waiver].append(gemm)
    for (executed, requested, is_named, _), gemms in groups.items():
        where = Where.of(gemms)
        what = count(len(where.modules), "layer") if is_named else "GEMMs of no known layer"
        is_ignored = all(_ignores_its_wgrad_setting(gemm, intent.layer_of(gemm)) for gemm in gemms)
        words = case.stack.words("wgrad-ignored" if is_ignored else "overquantized")
        module = gemms[0].module or ""
        fix = words["fix"].format(
            precision=requested.upper(), module=module, leaf=split_index(module)[2] or module
        )
        if intent.default.precision == "bf16" and intent.of(gemms[0]) is intent.default:
            fix = "turn low precision off for the baseline"
        yield Finding(
            RULE,
            f"{what} ran in {executed.upper()}{since(gemms)}, "
            f"but {requested.upper()} was requested",
            where,
            cause=words.get("text") or _cause(gemms),
            evidence=(
                f"requested by {some(intent.of(gemm).asked_by or '' for gemm in gemms)}",
                f"dispatched with {some(gemm.operands or 'unknown' for gemm in gemms)} operands",
                f"executed as {some((short_kernel(gemm.kernel) for gemm in gemms), 1)}",
            ),
            fix=f"{fix}\n{advice.offer(RULE, where)}" if is_named else fix,
            brief_fix=fix,
            step=first_step(gemms),
        )


def _ignores_its_wgrad_setting(gemm: Gemm, layer: Layer | None) -> bool:
    """Whether Wgrad alone was declared high, which Transformer Engine has no way to do."""
    is_declared = layer is not None and layer.declared_passes == gemm.pass_ == "wgrad"
    return is_declared and gemm.backend == "te"


def _cause(gemms: list[Gemm]) -> str | None:
    if recipes := some(gemm.recipe for gemm in gemms if gemm.recipe and gemm.backend == "te"):
        entered = some(gemm.autocast_source for gemm in gemms if gemm.autocast_source)
        return f"{recipes} was in force" + (f", entered at {entered}" if entered else "")
    return "the layer was converted" if gemms[0].backend == "torch" else None
