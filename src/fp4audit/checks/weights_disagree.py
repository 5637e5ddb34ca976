"""The weights that GEMMs read are not those of their parameters, their masters or other ranks.

During a long warm-up the weights barely move, so a copy that is never renewed gives results that
look right. This rule therefore compares values, in the last step of `check`, and fires in these
cases:

- Over `max_share` of a cached quantized weight is not what a new cast would give, or as much of its
  transposed copy is not its transpose.
- As much of a weight is no rounding of its FP32 master, up or down.
- Ranks hold different values, though they get the same gradient or hold the same quantized bytes.

A layer that `wrong-result` or `weights-not-updated` names is left out.
"""

from collections import defaultdict
from collections.abc import Iterator

from fp4audit.audit.model import Numbers, Weights
from fp4audit.checks.weights_not_updated import stuck_layers
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, where_of_layers
from fp4audit.wording import count

RULE = "weights-disagree"
NEEDS = ("probe", "gradients", "weights")
_COPIES = {"fprop": "stale-weights", "dgrad": "stale-transpose"}


def check(case: Case) -> Results:
    audit, limit, diagnosis = case.audit, case.settings.of(RULE)["max_share"], case.diagnosis
    if case.coverage.precision_only:
        yield from case.coverage.unjudged()
    outdated = [row for row in diagnosis.judged if (row.outdated or 0) > limit]
    wrong = {(x.rank, x.module) for x in diagnosis.judged if outdated and diagnosis.is_wrong(x)}
    for pass_, topic in _COPIES.items():
        if rows := [x for x in outdated if x.pass_ == pass_ and (x.rank, x.module) not in wrong]:
            worst = max(rows, key=lambda row: row.outdated or 0)
            evidence = f"{worst.module}: {worst.outdated:.2%} of the copy's values are out of date"
            is_graphed = pass_ == "fprop" and (gemm := diagnosis.gemm(worst)) and gemm.captured
            words = case.stack.words("stale-in-graph" if is_graphed else topic, "numerics")
            yield _finding(case, rows, "their parameters", words, evidence)
    astray = [each for each in audit.weights if (each.astray or 0) > limit]
    stuck = stuck_layers(case) if astray else {}
    if astray := [each for each in astray if (each.rank, each.module) not in stuck]:
        most = max(astray, key=lambda each: each.astray or 0)
        evidence = f"{most.module}: {most.astray:.2%} of its values are no rounding of its master's"
        words = case.stack.words("master", "gradients")
        yield _finding(case, astray, "their masters", words, evidence)
    yield from _among_ranks(case)


def _among_ranks(case: Case) -> Results:
    named: set[str] = set()
    for column, topic in (("stored", "replica-scales"), ("gradient", "replicas")):
        split = [x for x in _split(case.audit.weights, column) if x[0].module not in named]
        if split:
            one = split[0][0]
            other = next(each for each in split[0] if each.values != one.values)
            norms = f"{one.norm:.6g} on rank {one.rank}, and {other.norm:.6g} on rank {other.rank}"
            evidence = f"{one.module}: the same rows have a norm of {norms}"
            rows = [each for replicas in split for each in replicas]
            named |= {each.module for each in rows}
            words = case.stack.words(topic, "gradients")
            yield _finding(case, rows, "the other ranks", words, evidence)


def _split(weights: list[Weights], column: str) -> Iterator[list[Weights]]:
    """The replicas, as this checksum shows them, whose values are not all the same."""
    replicas: dict[tuple[str, int], list[Weights]] = defaultdict(list)
    for each in weights:
        if checksum := getattr(each, column):
            replicas[each.module, checksum].append(each)
    return (group for group in replicas.values() if len({each.values for each in group}) > 1)


def _finding(
    case: Case, rows: list[Numbers] | list[Weights], other: str, words: dict[str, str], shown: str
) -> Finding:
    where = where_of_layers(case.audit, rows)
    layers = count(len(where.modules), "quantized layer")
    message = f"the weights that {layers} read are not those of {other}"
    return Finding(RULE, message, where, words["text"], (shown,), fix=words["fix"])
