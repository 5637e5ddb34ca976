"""NVFP4 ran without a part of the published pretraining recipe.

NVFP4 pretraining, as published, rests on a random Hadamard transform, stochastic rounding of
gradients, 2D scaling of weights, and final blocks in BF16 or MXFP8. A run without one of them has
the same GEMM kernels and may diverge. An `NVTE_NVFP4_DISABLE_*` variable left in a container is
enough.

Each part is required only if its setting is true, as all four are under the preset
`nvfp4-pretraining`. The first three are read from Transformer Engine's `NVFP4BlockScaling`. Where
the audit does not show a required part, the verdict is inconclusive.
"""

from fp4audit.audit.model import Audit, Gap
from fp4audit.policy.blocks import blocks
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where

RULE = "nvfp4-recipe"
# For each setting: its name in a sentence, and the recipe's option that turns it off.
_PARTS = {
    "hadamard_transform": ("the Hadamard transform", "disable_rht"),
    "stochastic_rounding": ("stochastic rounding", "disable_stochastic_rounding"),
    "weight_scaling_2d": ("2D weight scaling", "disable_2d_quantization"),
}


def check(case: Case) -> Results:
    audit = case.audit
    required = [key for key, value in case.settings.of(RULE).items() if value is True]
    if not required:
        return
    recipes = [recipe for recipe in audit.recipes if recipe.precision == "nvfp4"]
    unseen = []
    for name, option in (_PARTS[key] for key in required if key in _PARTS):
        if any(recipe.options.get(option) for recipe in recipes):
            yield _turned_off(audit, name, option)
        elif not recipes or any(recipe.options.get(option) is None for recipe in recipes):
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
            "Run `fp4audit check` on a job that uses Transformer Engine's NVFP4BlockScaling, or "
            f"turn these off under [rules.{RULE}].",
        )


def _turned_off(audit: Audit, name: str, option: str) -> Finding:
    variable = f"NVTE_NVFP4_{option.upper()}"
    is_by_variable = audit.run.settings.get(variable) == "1"
    return Finding(
        RULE,
        f"NVFP4 ran without {name}",
        cause=f"the job runs with {variable}=1" if is_by_variable else None,
        evidence=(f"the recipe has {option}=True",),
        fix=f"unset {variable}" if is_by_variable else f"build the recipe without {option}",
    )


def _quantized_tail(audit: Audit, last_block: set[str]) -> Results:
    if gemms := [g for g in audit.gemms if g.module in last_block and g.executed == "nvfp4"]:
        yield Finding(
            RULE,
            "the model's last block ran in NVFP4",
            Where.of(gemms),
            fix="keep the last blocks, up to about 15% of all, in BF16 or MXFP8",
        )
