"""NVFP4 ran without a part of the published pretraining recipe.

NVFP4 pretraining, as published, rests on a random Hadamard transform, stochastic rounding of
gradients, 2D scaling of weights, and final blocks in BF16 or MXFP8. A run without one of them has
the same GEMM kernels and may diverge. An `NVTE_NVFP4_DISABLE_*` variable left in a container is
enough.

Each part is required only if its setting is true, as all four are under the preset
`nvfp4-pretraining`. Under Transformer Engine the first three are read from the quantizers that made
each GEMM's operands, so a `CustomRecipe` is judged too, and so is a recipe that was changed after
it was built. torchao's `NVFP4Linear` has all three built in. Where the audit does not show a
required part, the verdict is inconclusive.
"""

from fp4audit.audit.model import Audit, Gap, Gemm
from fp4audit.policy.blocks import blocks
from fp4audit.probe.events import HADAMARD, STOCHASTIC, WEIGHTS_2D
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where

RULE = "nvfp4-recipe"
# For each setting: its name in a sentence, the recipe's flag against it, the quantizer's for it.
_PARTS = {
    HADAMARD: ("the Hadamard transform", "disable_rht", "with_rht"),
    STOCHASTIC: ("stochastic rounding", "disable_stochastic_rounding", "stochastic_rounding"),
    WEIGHTS_2D: ("2D weight scaling", "disable_2d_quantization", "with_2d_quantization"),
}
# On a weight, the Hadamard transform would spoil Dgrad.
_ROLES = {HADAMARD: "input and grad_output", STOCHASTIC: "grad_output", WEIGHTS_2D: "weight"}


def check(case: Case) -> Results:
    audit = case.audit
    required = [key for key, value in case.settings.of(RULE).items() if value is True]
    if not required:
        return
    gemms = [gemm for gemm in audit.gemms if gemm.executed == "nvfp4"]
    unread = [gemm for gemm in gemms if gemm.lacks is None]
    # A recipe speaks only where no quantizer does.
    recipes = [r for r in audit.recipes if r.precision == "nvfp4"] if unread or not gemms else None
    is_vouched = all(_follows_a_recipe(case, gemm) for gemm in unread)
    unseen = []
    for part in filter(_PARTS.__contains__, required):
        name, option, _ = _PARTS[part]
        turned_off = [recipe.options.get(option) for recipe in recipes or []]
        lacking = [gemm for gemm in gemms if part in (gemm.lacks or "").split()]
        if lacking or any(turned_off):
            yield _turned_off(audit, part, lacking)
        elif recipes == [] or None in turned_off or not is_vouched:
            unseen.append(name)
    if "high_precision_tail" in required and not case.missing_ranks:
        stack = blocks(audit)
        if stack:
            yield from _quantized_tail(audit, stack[max(stack)])
        else:
            unseen.append("the last block's precision")
    if unseen:
        yield Gap(
            f"Required of NVFP4, but not seen in this audit: {', '.join(unseen)}.",
            "Run `fp4audit check` on a job that uses Transformer Engine's NVFP4 quantizers or "
            f"torchao's NVFP4Linear, or turn these off under [rules.{RULE}].",
        )


def _follows_a_recipe(case: Case, gemm: Gemm) -> bool:
    """Whether a recipe made a GEMM's operands, and not the job's own casts or quantizers."""
    if gemm.backend == "te":
        return gemm.recipe != "CustomRecipe"
    layer = case.intent.layer_of(gemm)
    return layer is not None and layer.converted == "nvfp4"


def _turned_off(audit: Audit, part: str, gemms: list[Gemm]) -> Finding:
    name, option, flag = _PARTS[part]
    variable, cause = f"NVTE_NVFP4_{option.upper()}", None
    fix = f"build the recipe without {option}, and assign nothing to its fp4_quant_* fields"
    if gemms and all(gemm.recipe == "CustomRecipe" for gemm in gemms):
        cause = "the CustomRecipe's qfactory leaves it out"
        fix = f"give NVFP4Quantizer {flag}=True for {_ROLES[part]}, and for no other role"
    elif audit.run.settings.get(variable) == "1":
        cause, fix = f"the job runs with {variable}=1", f"unset {variable}"
    evidence = f"a quantizer has {flag}=False" if gemms else f"the recipe has {option}=True"
    return Finding(RULE, f"NVFP4 ran without {name}", Where.of(gemms), cause, (evidence,), fix=fix)


def _quantized_tail(audit: Audit, last_block: set[str]) -> Results:
    if gemms := [g for g in audit.gemms if g.module in last_block and g.executed == "nvfp4"]:
        yield Finding(
            RULE,
            "the model's last block ran in NVFP4",
            Where.of(gemms),
            fix="keep the last blocks, up to about 15% of all, in BF16 or MXFP8",
        )
