"""The keys of a settings file, and how each refines the settings beneath it."""

import re
from dataclasses import replace
from pathlib import Path

from fp4audit import limits
from fp4audit.audit.model import PASSES
from fp4audit.errors import InputError
from fp4audit.kernels.classifier import Classifier
from fp4audit.patterns import Pattern
from fp4audit.policy.settings import SEVERITIES, Expectation, Settings, Waiver
from fp4audit.policy.table import Table
from fp4audit.precision import BITS, LOW

EXPECTABLE = ("nvfp4", "mxfp8", "fp8", "bf16")
MAPPABLE = (*LOW, *(name for name, bits in BITS.items() if bits >= 16))
_SCALARS = ("preset", "expect", "fail_on", "allow_high_precision", "ranks")
_TABLES = ("precision", "allow", "rules", "kernel", "recipe")


def refine(settings: Settings, table: Table) -> Settings:
    """`settings` with what a preset, a file or the flags set. `table.place` names which."""
    table.allow_only((*_SCALARS, *_TABLES))
    # Reports are passed around, so they name no folder.
    source = Path(table.place).name
    if expect := table.choice("expect", EXPECTABLE):
        settings = replace(settings, expect=expect, expected_by=source)
    if (percent := table.number("allow_high_precision", 0, 100)) is not None:
        settings = replace(settings, allow_high_precision=percent)
    if "ranks" in table.values:
        settings = replace(settings, ranks=_ranks(table))
    rules = settings.rule_names
    rows = (*table.tables("precision"), *table.tables("allow"))
    patterns = sum(len(row.texts("modules")) for row in rows)
    limits.require_at_most(patterns, limits.PATTERNS, f"{table.place}: patterns")
    entries = [
        _expectation(row, f"[[precision]] {number} of {source}")
        for number, row in enumerate(table.tables("precision"), start=1)
    ]
    waivers = [
        _waiver(row, f"[[allow]] {number} of {source}", rules)
        for number, row in enumerate(table.tables("allow"), start=1)
    ]
    return replace(
        settings,
        fail_on=table.choice("fail_on", SEVERITIES[1:]) or settings.fail_on,
        rules={**settings.rules, **_rule_settings(table, settings, rules)},
        recipe={**settings.recipe, **_recipe(table)},
        kernels=(*_kernels(table), *settings.kernels),
        precision_map=(*settings.precision_map, *entries),
        waivers=(*settings.waivers, *waivers),
    )


def _ranks(table: Table) -> frozenset[int]:
    text = str(table.values["ranks"]).strip("[]")
    spans = [re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(s[1]), int(s[2] or s[1]) + 1) if s else range(0) for s in spans]
    if not all(ranges):
        table.refuse(f"ranks must be numbers and rising ranges, such as 0,8-15, not {text!r}")
    count = max(sum(map(len, ranges)), *(each[-1] + 1 for each in ranges))
    limits.require_at_most(count, limits.WORLD_SIZE, f"{table.place}: ranks")
    return frozenset(rank for each in ranges for rank in each)


def _recipe(table: Table) -> dict[str, object]:
    pinned = Table(table.values.get("recipe", {}), f"{table.place}: [recipe]")
    for key, value in pinned.values.items():
        if key in _SCALARS:
            pinned.allow_only(("name",), _SCALARS)
        if not isinstance(value, str | int | float):
            pinned.refuse(f"{key} must be a word, a number, true or false")
    return dict(pinned.values)


def _expectation(row: Table, origin: str) -> Expectation:
    row.allow_only(("modules", "passes", "expect"), _SCALARS)
    row.require("expect", 'the precision of these layers, such as "bf16"')
    return Expectation(_modules(row), _passes(row), origin, row.choice("expect", MAPPABLE) or "")


def _waiver(row: Table, origin: str, rules: list[str]) -> Waiver:
    row.allow_only(("modules", "passes", "rule", "reason"), _SCALARS)
    modules = _modules(row)
    reason = row.values.get("reason")
    if not (isinstance(reason, str) and any(map(str.isalnum, reason))):
        row.refuse("needs a 'reason': a few words on why this is meant, shown in every report")
    return Waiver(
        modules, _passes(row), origin, row.choice("rule", rules), " ".join(reason.split())
    )


def _modules(row: Table) -> tuple[Pattern, ...]:
    row.require("modules", 'patterns for module paths, such as ["layers.3.*"]')
    texts = row.texts("modules")
    try:
        return tuple(map(Pattern.parse, texts))
    except InputError as error:
        row.refuse(f"modules: {error}")


def _passes(row: Table) -> tuple[str, ...]:
    if row.values.get("passes") == []:
        row.refuse("passes is empty; leave it out to mean every pass")
    return row.choices("passes", PASSES)


def _rule_settings(
    table: Table, settings: Settings, rules: list[str]
) -> dict[str, dict[str, object]]:
    by_rule = Table(table.values.get("rules", {}), f"{table.place}: [rules]")
    by_rule.allow_only(rules, _SCALARS)
    refined = {}
    for rule, values in by_rule.values.items():
        own, before = Table(values, f"{table.place}: [rules.{rule}]"), settings.of(rule)
        own.allow_only(before, _SCALARS)
        refined[rule] = before | {
            key: own.choice(key, SEVERITIES) if key == "severity" else own.like(key, before[key])
            for key in values
        }
    return refined


def _kernels(table: Table) -> list[dict[str, object]]:
    signatures = [row.values for row in table.tables("kernel")]
    limits.require_at_most(len(signatures), limits.SIGNATURES, f"{table.place}: kernel signatures")
    try:
        if signatures:
            Classifier(signatures)
    except InputError as error:
        table.refuse(str(error))
    except RecursionError:
        table.refuse("a kernel signature's pattern is nested too deeply")
    return signatures
