"""The job ran another recipe, or other options, than the settings pin.

Delayed and current scaling are both FP8, and a margin changes no kernel, so only a pin notices such
a change. The `[recipe]` table of the settings holds a `name` and any options, spelled as the report
shows them; `fp4audit init` drafts it. Every recipe that was in force must agree with it.

An option that the run did not record makes the verdict inconclusive.
"""

from fp4audit.audit.model import Gap
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results
from fp4audit.wording import some

RULE = "recipe-mismatch"


def check(case: Case) -> Results:
    pinned = case.settings.recipe
    ran = [{"name": recipe.name, **recipe.options} for recipe in case.audit.recipes]
    wrong = {
        key: some(str(recipe[key]) for recipe in ran if key in recipe)
        for key, value in pinned.items()
        if any(_differs(recipe.get(key, value), value) for recipe in ran)
    }
    if wrong:
        yield Finding(
            RULE,
            "; ".join(f"the recipe's {key} is {wrong[key]}, not {pinned[key]}" for key in wrong),
            fix=f"{_fix(case, list(wrong))}, or change [recipe] in the settings",
        )
    elif unknown := [key for key in pinned if not ran or any(key not in each for each in ran)]:
        yield Gap(
            f"The settings pin the recipe's {some(unknown)}, which this run did not record.",
            "Check the spelling against `fp4audit init`, and run `check` again.",
        )


def _differs(ran: object, pinned: object) -> bool:
    return str(ran).lower() != str(pinned).lower()


def _fix(case: Case, keys: list[str]) -> str:
    pinned, terms = case.settings.recipe, case.stack.terms
    if not terms.recipe_flags.keys() >= set(keys):
        return "build the recipe with " + ", ".join(f"{key} {pinned[key]}" for key in keys)
    values = {key: terms.recipe_values.get(str(pinned[key]), str(pinned[key])) for key in keys}
    spelled = terms.recipe_setting.format
    flags = " ".join(spelled(flag=terms.recipe_flags[k], value=values[k].lower()) for k in keys)
    return f"pass `{flags}`"
