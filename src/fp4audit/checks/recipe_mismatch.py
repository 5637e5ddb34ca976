"""The job ran another recipe, or other options, than the settings pin.

Delayed and current scaling are both FP8, and a margin changes no kernel, so only a pin notices such
a change. The `[recipe]` table of the settings holds a `name` and any options, spelled as the report
shows them; `fp4audit init` drafts it. Every recipe that was in force must agree with it.

A framework's own settings are a pin too: the rule fires if no recipe that ran has the options of
accelerate's `fp8_config` or `TERecipeKwargs`. Those that are at accelerate's default do not count.

An option that the run did not record makes the verdict inconclusive.
"""

from collections.abc import Mapping

from fp4audit.audit.model import Gap
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results
from fp4audit.wording import some

RULE = "recipe-mismatch"


def check(case: Case) -> Results:
    pinned, asked = case.settings.recipe, case.stack.asked_recipe
    ran = [{"name": recipe.name, **recipe.options} for recipe in case.audit.recipes]
    # A model may open an autocast of its own beside the framework's.
    if ran and all(_departures([recipe], asked) for recipe in ran):
        words, message = case.stack.words("recipe-dropped"), _departures(ran, asked).values()
        yield Finding(RULE, "; ".join(message), cause=words["text"], fix=words["fix"])
    if wrong := _departures(ran, pinned):
        fix = f"{_fix(case, list(wrong))}, or change [recipe] in the settings"
        yield Finding(RULE, "; ".join(wrong.values()), fix=fix)
    elif unknown := [key for key in pinned if not ran or any(key not in each for each in ran)]:
        yield Gap(
            f"The settings pin the recipe's {some(unknown)}, which this run did not record.",
            "Check the spelling against `fp4audit init`, and run `check` again.",
        )


def _departures(ran: list[dict[str, object]], wanted: Mapping[str, object]) -> dict[str, str]:
    """In words, for each option that some recipe has otherwise."""
    return {
        key: f"the recipe's {key} is {some(str(r[key]) for r in ran if key in r)}, not {value}"
        for key, value in wanted.items()
        if any(str(recipe.get(key, value)).lower() != str(value).lower() for recipe in ran)
    }


def _fix(case: Case, keys: list[str]) -> str:
    pinned, terms = case.settings.recipe, case.stack.terms
    if not terms.recipe_flags.keys() >= set(keys):
        return "build the recipe with " + ", ".join(f"{key} {pinned[key]}" for key in keys)
    values = {key: terms.recipe_values.get(str(pinned[key]), str(pinned[key])) for key in keys}
    spelled = terms.recipe_setting.format
    flags = " ".join(spelled(flag=terms.recipe_flags[k], value=values[k].lower()) for k in keys)
    return f"pass `{flags}`"
