"""A pattern in a framework's own settings selects no layer.

Megatron reads `--te-precision-config-file` without checking its patterns, so a mistyped one leaves
its layers in the job's precision and says nothing. A pattern also selects nothing if earlier
matchers take all its layers. Among torchtitan's converters of different precisions, one whose
`fqns` name nothing is reported in the same way.

The rule fires if a pattern matched on no rank. It needs every rank, since a pipeline stage holds
only some layers.
"""

import difflib

from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Unjudged
from fp4audit.wording import split_index

RULE = "ignored-setting"


def check(case: Case) -> Results:
    if case.stack.terms.has_selectors and (unjudged := case.lacks("selectors")):
        yield unjudged
    selectors = case.audit.selectors
    alive = {selector.pattern for selector in selectors if selector.matched}
    dead = {each.pattern: each.origin for each in selectors if each.pattern not in alive}
    if dead and case.missing_ranks:
        yield Unjudged("needs the layers of every rank")
        return
    words = case.stack.words("idle-selector")
    for pattern, origin in dead.items():
        yield Finding(
            RULE,
            f'the pattern "{pattern}" in {origin} selects no layer',
            cause=words["text"],
            fix=_respelled(case, pattern) or words["fix"],
        )


def _respelled(case: Case, pattern: str) -> str | None:
    ends = sorted(
        {f"*{split_index(layer.module)[2] or layer.module}" for layer in case.audit.layers}
    )
    closest = difflib.get_close_matches(pattern, ends, n=1)
    if case.stack.terms.has_selectors and closest and closest != [pattern]:
        return f'write pattern: "{closest[0]}", or remove the matcher'
    return None
