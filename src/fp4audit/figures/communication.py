"""The time and the bytes of a rank's collectives."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

from fp4audit.audit.model import Audit, Collective

_KIND = attrgetter("op", "purpose", "bits", "bytes", "calls", "steps", "module", "group_size")


def has_peers(audit: Audit) -> bool:
    return max(audit.run.world_size or 0, len(audit.ranks)) > 1


def exposed_us(rows: Iterable[Collective]) -> defaultdict[int, float]:
    """Each rank's time in these during one step, while its GPU computed nothing."""
    times: defaultdict[int, float] = defaultdict(float)
    for row in rows:
        times[row.rank] += row.per_step(row.exposed_us)
    return times


def transfers(audit: Audit, rank: int) -> list[Collective]:
    """A rank's collectives without its wait for peers: the last to arrive is exposed the least."""
    own = [replace(row) for row in audit.collectives if row.rank == rank]
    by_kind = {_KIND(row): row for row in own}
    for row in audit.collectives:
        if row.exposed_us is not None and (alike := by_kind.get(_KIND(row))) and alike.exposed_us:
            alike.exposed_us = min(alike.exposed_us, row.exposed_us)
    return own


def size(byte_count: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if (scaled := byte_count / 2**power) >= 1:
            return f"{scaled:.{1 if scaled < 100 else 0}f} {unit}"
    return f"{byte_count:.0f} B"
