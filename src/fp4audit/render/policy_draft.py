"""Writes a first settings file from a judged run."""

import json
from collections import defaultdict
from collections.abc import Iterator

from fp4audit.audit.model import PASSES
from fp4audit.checks import precision_fallback, recipe_mismatch, unexpected_quantization
from fp4audit.patterns import exact_patterns
from fp4audit.policy.schema import EXPECTABLE, MAPPABLE
from fp4audit.precision import BITS
from fp4audit.render.summary import rehearsed
from fp4audit.toml_text import toml_comment, toml_list, toml_string
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report

_HEADING = """\
# Written by `fp4audit init`. Review and commit it: `check` and `report` then fail when a layer
# runs above or below its precision here. Of two entries for one layer, the later counts."""
Asked = tuple[str, str | None]  # a precision, and why it is not the default


def draft(report: Report, preset: str | None, as_run: bool = False) -> str:
    default, allowance = report.intent.default.precision, report.settings.allow_high_precision
    top = [f"preset = {toml_string(preset)}"] if preset else []
    top += [f"expect = {toml_string(default)}"] if default in EXPECTABLE else []
    top += [f"allow_high_precision = {allowance:g}"] if allowance is not None else []
    ranks = rehearsed(report.audit)
    parts = [
        f"{_HEADING}\n# From a rehearsal of {ranks}." if ranks else _HEADING,
        "\n".join(top),
        _inactive_pin(report),
        *_entries(report, as_run),
        *_inactive_tables(report, as_run),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def departures(report: Report, as_run: bool) -> list[Finding]:
    """The findings on layers that the map does not accept."""
    rules = (precision_fallback.RULE, unexpected_quantization.RULE)
    found = (each for each in report.findings if each.rule in rules and each.where.modules)
    return [f for f in found if not (as_run and report.waiver_advice.precision_of(f.where))]


def _inactive_pin(report: Report) -> str:
    has_other = any(each.rule == recipe_mismatch.RULE for each in report.findings)
    if len(report.audit.recipes) != 1 or has_other:
        return ""
    (recipe,) = report.audit.recipes
    pinned = {"name": recipe.name, **recipe.options}
    pairs = [f"{key} = {json.dumps(value)}" for key, value in pinned.items() if value is not None]
    return toml_comment("recipe = { " + ", ".join(pairs) + " }")


def _entries(report: Report, as_run: bool) -> Iterator[str]:
    groups: dict[tuple[Asked, tuple[str, ...]], list[str]] = defaultdict(list)
    for module, by_pass in _asked(report, as_run).items():
        # What ranks or calls disagree on has no one entry, and stays with the default.
        agreed = {pass_: next(iter(found)) for pass_, found in by_pass.items() if len(found) == 1}
        for asked in dict.fromkeys(agreed.values()):
            passes = tuple(pass_ for pass_ in PASSES if agreed.get(pass_) == asked)
            groups[asked, passes if len(passes) < len(by_pass) else ()].append(module)
    for (precision, why), passes in sorted(groups, key=lambda group: BITS[group[0][0]]):
        patterns = exact_patterns(groups[(precision, why), passes])
        lines = ["[[precision]]" + (f"  {toml_comment(why)}" if why else ""), _modules(patterns)]
        lines += [f"passes = {toml_list(passes)}"] if passes else []
        yield "\n".join([*lines, f"expect = {toml_string(precision)}"])


def _asked(report: Report, as_run: bool) -> dict[str, dict[str, set[Asked]]]:
    """Collects what was requested. Unless `as_run`, only an exempt layer is taken at its word."""
    asked: dict[str, dict[str, set[Asked]]] = defaultdict(lambda: defaultdict(set))
    for gemm in report.audit.gemms:
        layer, wanted = report.intent.layer_of(gemm), report.intent.of(gemm)
        if layer and layer.kind == "linear" and not gemm.forward_only:
            precision = gemm.executed if wanted.exempt else wanted.precision
            found = asked[layer.module][gemm.pass_]
            has_departed = report.intent.is_fallback(gemm) or report.intent.is_overquantized(gemm)
            if as_run and has_departed and gemm.executed in MAPPABLE:
                found.add((gemm.executed, "as it ran"))
            elif precision in MAPPABLE:
                is_declared = wanted.asked_by == layer.declared_by or not layer.declared_passes
                found.add(
                    (precision, wanted.exempt or (layer.declared_by if is_declared else None))
                )
    return asked


def _modules(patterns: list[str]) -> str:
    if len(patterns) == 1:
        return f"modules = {toml_list(patterns)}"
    return "\n".join(["modules = [", *(f"    {toml_string(each)}," for each in patterns), "]"])


def _inactive_tables(report: Report, as_run: bool) -> Iterator[str]:
    for finding in departures(report, as_run):
        lines = [
            f"FAILING: {finding.message}.",
            *([f"Cause: {finding.cause}."] if finding.cause else []),
            "Mend it; or if it is meant, uncomment this table.",
            *report.waiver_advice.table(finding.rule, finding.where),
        ]
        yield "\n".join(map(toml_comment, lines))
