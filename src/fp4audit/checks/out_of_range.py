"""The recipe is followed, but its scales flush or clip a material share of a tensor.

One token with a gradient a million times the others' sets a tensor's scale, and the rest round to
zero. The GEMM's error looks normal, since that token holds nearly all of the norm.

Every format flushes small values, NVFP4 many of them, and that alone does no harm. Tokens that a
model has learnt have next to no gradient, too. So the rule counts whole tokens, or whole channels
of a weight, that come out more than half wrong, and fires above `max_lost_share` of them. It also
fires where over `max_clipped_share` of an operand's values lie beyond the scale that delayed
scaling chose. A GEMM that `wrong-result` names is left out. So are the copies of one row in a
layer's input, which are padding: a norm turns zeroed embeddings into its own small bias.
"""

from collections import defaultdict
from collections.abc import Iterator

from fp4audit.audit.model import Numbers, Operand
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results
from fp4audit.wording import count

RULE = "out-of-range"
NEEDS = ("probe", "gradients")


def check(case: Case) -> Results:
    diagnosis = case.diagnosis
    yield from case.coverage.unjudged()
    found: dict[tuple[str, str], list[tuple[float, Numbers, Operand]]] = defaultdict(list)
    for row in filter(_has_losses, diagnosis.judged):
        for topic, share, operand in _misfits(case, row):
            if not diagnosis.is_wrong(row):
                found[topic, operand.name].append((share, row, operand))
    for (topic, name), misfits in found.items():
        share, row, operand = max(misfits, key=lambda misfit: misfit[0])
        where = diagnosis.where(row for _, row, _ in misfits)
        words, layers = case.stack.words(topic, "numerics"), count(len(where.modules), "layer")
        if topic == "range-clipped":
            message, harm = f"the {name} of {layers} is clipped", f"{share:.1%} of its values"
        else:
            message = f"the {name} of {layers} is flushed to zero"
            rows = "channels" if name == "weight" else "tokens"
            harm = f"{share:.0%} of its {rows} and {operand.flushed or 0:.0%} of its values"
        evidence = f"{row.module}, {row.pass_.title()}: {harm}"
        yield Finding(
            RULE, message, where, words["text"].format(operand=name), (evidence,), fix=words["fix"]
        )


def _has_losses(row: Numbers) -> bool:
    return bool(row.left_lost or row.right_lost or row.left_clipped or row.right_clipped)


def _misfits(case: Case, row: Numbers) -> Iterator[tuple[str, float, Operand]]:
    limits = case.settings.of(RULE)
    for operand in row.operands:
        if operand.clipped and operand.clipped > limits["max_clipped_share"]:
            yield "range-clipped", operand.clipped, operand
        # Wgrad's rows are an activation's channels, many of which are all but unused.
        elif row.pass_ != "wgrad" and operand.lost and operand.lost > limits["max_lost_share"]:
            gemm = case.diagnosis.gemm(row)
            is_coarse = gemm is not None and gemm.scaling in ("current", "delayed")
            yield "range-flushed" if is_coarse else "range-flushed-finely", operand.lost, operand
