"""Reads the value of --rehearse."""

import re

from fp4audit import limits
from fp4audit.errors import InputError

_SPAN = r"\d{1,20}(?:-\d{1,20})?"
_RANKS_OF_WORLD = re.compile(rf"(auto|{_SPAN}(?:,{_SPAN})*)/([1-9]\d{{0,19}})")
_TOO_MANY = "--rehearse: ranks to run in turn"


def parse_rehearsal(text: str) -> tuple[list[int] | None, int]:
    """The ranks, or None for one of each pipeline stage, and the world's size."""
    if not (match := _RANKS_OF_WORLD.fullmatch(text.replace(" ", ""))):
        raise InputError(f"--rehearse {text}: write RANKS/WORLD, such as 0,448/512 or auto/512")
    world_size = int(match[2])
    limits.require_at_most(world_size, limits.WORLD_SIZE, "--rehearse: ranks in the world")
    if match[1] == "auto":
        return None, world_size
    ranks: set[int] = set()
    for span in match[1].split(","):
        first, last = int(span.partition("-")[0]), int(span.rpartition("-")[2])
        if not first <= last < world_size:
            raise InputError(f"--rehearse {text}: {span} is not among the ranks 0-{world_size - 1}")
        limits.require_at_most(last + 1 - first, limits.REHEARSED_RANKS, _TOO_MANY)
        ranks.update(range(first, last + 1))
        limits.require_at_most(len(ranks), limits.REHEARSED_RANKS, _TOO_MANY)
    return sorted(ranks), world_size
