"""Reads the value of --rehearse."""

import re

from fp4audit.errors import InputError

_SPAN = r"\d{1,7}(?:-\d{1,7})?"
_RANKS_OF_WORLD = re.compile(rf"(auto|{_SPAN}(?:,{_SPAN})*)/([1-9]\d{{0,6}})")


def parse_rehearsal(text: str) -> tuple[list[int] | None, int]:
    """The ranks, or None for one of each pipeline stage, and the world's size."""
    if not (match := _RANKS_OF_WORLD.fullmatch(text.replace(" ", ""))):
        raise InputError(f"--rehearse {text}: write RANKS/WORLD, such as 0,448/512 or auto/512")
    world_size = int(match[2])
    if match[1] == "auto":
        return None, world_size
    ranks: set[int] = set()
    for span in match[1].split(","):
        first, last = int(span.partition("-")[0]), int(span.rpartition("-")[2])
        if not first <= last < world_size:
            raise InputError(f"--rehearse {text}: {span} is not among the ranks 0-{world_size - 1}")
        ranks.update(range(first, last + 1))
    return sorted(ranks), world_size
