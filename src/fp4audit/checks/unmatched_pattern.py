"""A pattern of the precision map matches no layer.

Such an entry guards nothing. Either it is mistyped, or the layers were renamed, removed or did
not run, and whatever took their place is no longer held to the map.

A pattern must match a whole module path, so the layers inside `layers.3` are `layers.3.*`. If the
entry names passes, the layer must have run one of them. Nothing is reported for a run that lacks
ranks or steps, which cannot pass anyway.
"""

import difflib
from collections.abc import Iterator, Sequence

from fp4audit.audit.model import Audit
from fp4audit.patterns import Pattern, exact_patterns
from fp4audit.policy.settings import Selection
from fp4audit.toml_text import toml_string
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results

RULE = "unmatched-pattern"


def check(case: Case) -> Results:
    yield from findings_on(RULE, case.settings.precision_map, case)


def findings_on(rule: str, selections: Sequence[Selection], case: Case) -> Results:
    audit = case.audit
    if selections and (unjudged := case.lacks("probe")):
        yield unjudged
    elif selections and audit.gemms and not (audit.gaps or case.missing_ranks):
        for selection, pattern in unmatched(selections, audit):
            names = " or ".join(map(str.title, selection.passes))
            passes = f" in {names}" if names else ""
            yield Finding(
                rule,
                f"{toml_string(pattern.text)} matches no layer{passes}",
                evidence=(f"written in {selection.origin}",),
                fix=_advice(pattern, audit),
            )


def unmatched(selections: Sequence[Selection], audit: Audit) -> Iterator[tuple[Selection, Pattern]]:
    ran = {(gemm.module, gemm.pass_) for gemm in audit.gemms if gemm.module is not None}
    for selection in selections:
        matched = {each for module, pass_ in ran for each in selection.matching(module, pass_)}
        yield from ((selection, each) for each in selection.modules if each not in matched)


def _advice(pattern: Pattern, audit: Audit) -> str:
    modules = sorted({gemm.module for gemm in audit.gemms if gemm.module is not None})
    if any(map(pattern.matches, modules)):
        return "correct its passes, or remove it"
    if any(map(Pattern.parse(f"{pattern.text}.*").matches, modules)):
        return f"write {toml_string(pattern.text + '.*')} for the layers inside it"
    for module in exact_patterns(difflib.get_close_matches(pattern.text, modules, n=1)):
        return f"correct or remove it; the nearest layer is {toml_string(module)}"
    return "correct or remove it"
