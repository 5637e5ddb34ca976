"""A model's stack of numbered blocks, such as `layers.0` to `layers.31`."""

import math
from collections import defaultdict

from fp4audit.audit.model import Audit
from fp4audit.wording import split_index


def blocks(audit: Audit) -> dict[int, set[str]]:
    """The linear layers of each block. Of several stacks, the one with the most layers counts."""
    stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module in dict.fromkeys(layer.module for layer in audit.layers if layer.kind == "linear"):
        stack, index, _ = split_index(module)
        if index is not None:
            stacks[stack][index].add(module)
    return max(stacks.values(), key=lambda stack: sum(map(len, stack.values())), default={})


def layers_at_the_ends(audit: Audit, start_share: float, tail_share: float) -> set[str]:
    if not (start_share or tail_share):
        return set()
    stack = blocks(audit)
    order = sorted(stack)
    # One pipeline stage cannot tell where the model ends; the missing ranks rule out a pass.
    if not missing_ranks(audit):
        # Rounded first, or 14% of 50 blocks would be 7.000000000000001 and so 8.
        start, tail = (round(share * len(order), 6) for share in (start_share, tail_share))
        order = order[: math.floor(start)] + order[len(order) - math.ceil(tail) :]
    return {module for index in order for module in stack[index]}


def missing_ranks(audit: Audit) -> set[int]:
    """The ranks that did not report. In a rehearsal, one speaks for its whole pipeline stage."""
    present = {rank.rank for rank in audit.ranks}
    if not audit.rehearsal:
        return set(range(audit.run.world_size or 0)) - present
    stages: dict[object, set[int]] = defaultdict(set)
    for each in audit.rehearsal:
        stages[("rank", each.number) if each.stage is None else each.stage].add(each.number)
    return {min(ranks) for ranks in stages.values() if ranks.isdisjoint(present)}
