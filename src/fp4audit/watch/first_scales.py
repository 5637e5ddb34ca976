"""Delayed scaling begins with no amax history, and its first scales are nobody's fault.

A lost history looks the same, and only Transformer Engine says which layers have one. So a layer's
past decides: it has a grace only in its first steps in a low precision.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from fp4audit.audit.model import Audit
from fp4audit.checks import wrong_result
from fp4audit.probe.events import DELAYED_SCALING_STEPS, ZEROS, delayable_recipe
from fp4audit.verdict.finding import Finding, Where
from fp4audit.watch.series import Episode
from fp4audit.wording import count

_AT_RESUME = "at-resume"  # the kind of the warning
_MOST_SPELLS = 4


@dataclass
class Spell:
    """The looks that saw a layer run in one way. It is stored."""

    recipes: dict[str, str]  # by pass; empty where that cannot have delayed scaling
    since: int
    until: int
    grace_ends: int  # the first step in which its scales must fit
    wrong_in: int | None = None  # the first look that held back a wrong result
    may_have_lost: bool = False  # for all that is known, it had a history before a resume

    @property
    def may_be_delayed(self) -> bool:
        return any(self.recipes.values())


Spells = dict[str, list[Spell]]  # by layer, the latest last


def starting_layers(
    spells: Spells,
    audit: Audit,
    steps: range,
    replaced: Container[str] = (),
    has_resumed: bool = False,
) -> dict[str, Spell]:
    """The layers that may have first scales in a look's steps. Brings `spells` up to date."""
    step, starting = steps[-1], {}
    for module, recipes in _recipes(audit).items():
        past = spells.setdefault(module, [])
        if not past or module in replaced or _has_changed(past[-1].recipes, recipes):
            known, is_in_doubt = past[-1].recipes if past else {}, has_resumed and not past
            ends = step + DELAYED_SCALING_STEPS
            past.append(Spell(known | recipes, step, step, ends, may_have_lost=is_in_doubt))
            del past[:-_MOST_SPELLS]
        past[-1].until = step
        if any(recipes.values()) and steps[0] < past[-1].grace_ends:
            starting[module] = past[-1]
    return starting


def to_excuse(audit: Audit, starting: set[str], is_spoilt: bool) -> set[str]:
    """A layer that does not say how it scales is judged at once if nothing looks spoilt."""
    if is_spoilt or any(layer.gradient in ZEROS for layer in audit.layers):
        return starting
    return starting & {gemm.module for gemm in audit.gemms if gemm.scaling == "delayed"}


def excuse(audit: Audit, layers: set[str]) -> None:
    """Leaves out what their scales may spoil. The layers before them may get no gradient either."""
    audit.numerics = [row for row in audit.numerics if row.module not in layers]
    audit.accumulations = [row for row in audit.accumulations if row.module not in layers]
    for layer in audit.layers:
        if layer.gradient in ZEROS:
            layer.gradient = None


def end_grace(spells: Spells, audit: Audit, step: int) -> None:
    """This look has judged its layers, and excused none."""
    for module in {row.module for row in audit.numerics if row.error is not None} & spells.keys():
        spell = spells[module][-1]
        spell.grace_ends = min(spell.grace_ends, step + 1)


def first_wrong(spells: Spells, layers: set[str]) -> int | None:
    steps = (spells[module][-1].wrong_in for module in layers & spells.keys())
    return min(filter(None, steps), default=None)


def as_of(spells: Spells, step: int) -> Spells:
    """What is known of each layer in the step from which the job goes on."""
    known = {module: _as_of(past, step) for module, past in spells.items()}
    return {module: past for module, past in known.items() if past}


def warning_at_resume(where: Where) -> Finding:
    return Finding(
        wrong_result.RULE,
        f"the results of {count(len(where.modules), 'quantized layer')} are off after a resume",
        where,
        "no look shows how they ran before it. Delayed scaling may have begun here, or have lost "
        f"its amax history. If they are still off in {DELAYED_SCALING_STEPS} steps, it is an error",
        fix="if the job had delayed scaling before, save and load its amax history",
        kind=_AT_RESUME,
    )


def without_confirmed(episodes: list[Episode], findings: list[Finding]) -> list[Episode]:
    """A wrong result that lasts takes the place of that warning, which must not seem to clear."""
    errors = (each for each in findings if (each.rule, each.kind) == (wrong_result.RULE, None))
    wrong = {module for each in errors for module in each.where.modules}

    def is_confirmed(episode: Episode) -> bool:
        is_standing = episode.finding.kind == _AT_RESUME and episode.cleared_step is None
        return is_standing and not wrong.isdisjoint(episode.finding.where.modules)

    return [each for each in episodes if not is_confirmed(each)]


def _recipes(audit: Audit) -> dict[str, dict[str, str]]:
    recipes: dict[str, dict[str, str]] = defaultdict(dict)
    for gemm in audit.gemms:
        recipe = delayable_recipe(gemm.backend, gemm.dispatched, gemm.scaling)
        if gemm.module and gemm.pass_ != "unknown" and (recipe or not gemm.forward_only):
            own = recipes[gemm.module]
            own[gemm.base_pass] = max(recipe, own.get(gemm.base_pass, ""))
    return recipes


def _has_changed(before: dict[str, str], now: dict[str, str]) -> bool:
    """A pass that does not run in a look has not changed."""
    return any(before.get(pass_, "") != recipe for pass_, recipe in now.items())


def _as_of(past: list[Spell], step: int) -> list[Spell]:
    if not (kept := [each for each in past if each.since <= step]):
        return []
    spell, later = kept[-1], past[len(kept) :]
    if later and later[0].may_be_delayed and spell.until <= step:
        # It changed at about this step. If that showed first scales, it may show them again.
        return [Spell({}, step, step, step)] if later[0].wrong_in else []
    if spell.wrong_in and spell.wrong_in > step:
        spell.wrong_in = None
    spell.may_have_lost |= spell.wrong_in is None
    return kept
