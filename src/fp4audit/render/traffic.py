"""What travels between ranks, in the words that every format uses."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fp4audit.audit.model import Audit, Collective
from fp4audit.figures.communication import exposed_us, size
from fp4audit.figures.ranks import step_times
from fp4audit.render.document import Fact
from fp4audit.wording import duration

_JSON_KEYS = ("rank", "op", "bits", "type", "group_size", "purpose", "modules", "transport")
_MOST_LINES = 3
_LEAST_SHOWN_SHARE = 0.01


@dataclass
class TrafficKind:
    """One step's collectives of a purpose, operation and type, in all layers of a rank."""

    example: Collective
    modules: list[str] = field(default_factory=list)
    has_more: bool = False  # of no known layer
    calls: float = 0.0
    bytes: float = 0.0
    exposed_us: float = 0.0
    total_us: float = 0.0

    @property
    def times(self) -> tuple[str, str] | None:
        """The exposed and the hidden time."""
        hidden_us = max(self.total_us - self.exposed_us, 0)
        return (duration(self.exposed_us), duration(hidden_us)) if self.total_us else None


def kinds(audit: Audit) -> list[TrafficKind]:
    """Sums up the first rank that communicates: the longest wait first, or else the largest."""
    rank = min((row.rank for row in audit.collectives), default=None)
    is_timed = not any(each.shares_gpu for each in audit.ranks if each.rank == rank)
    found: dict[tuple[object, ...], TrafficKind] = {}
    for row in (row for row in audit.collectives if row.rank == rank):
        key = (row.purpose, row.op, row.type, row.group_size, row.transport)
        kind = found.setdefault(key, TrafficKind(row))
        kind.modules += row.modules
        kind.has_more |= not row.module
        kind.calls += row.per_step(row.calls)
        kind.bytes += row.per_step(row.bytes)
        if is_timed:
            kind.exposed_us += row.per_step(row.exposed_us)
            kind.total_us += row.per_step(row.total_us)
    return sorted(found.values(), key=lambda kind: (-kind.exposed_us, -kind.bytes))


def facts(audit: Audit) -> Iterator[Fact]:
    if not (found := kinds(audit)):
        return
    counted = [kind for kind in found if kind.example.bytes is not None]
    least_bytes = _LEAST_SHOWN_SHARE * sum(kind.bytes for kind in found)
    least_us = _LEAST_SHOWN_SHARE * sum(kind.exposed_us for kind in found)
    shown = [kind for kind in counted if kind.bytes > least_bytes or kind.exposed_us > least_us]
    if shown:
        total = size(sum(kind.bytes for kind in counted))
        yield Fact("traffic", f"{total} {period(found[0])} on rank {found[0].example.rank}")
    for kind in shown[:_MOST_LINES]:
        row = kind.example
        what = f"{size(kind.bytes)}, {row.bits}-bit {row.op} among {row.group_size}"
        yield Fact("traffic", f"{row.purpose}: {what}{_times(kind)}")
    uncounted: dict[str, TrafficKind] = {}
    for kind in (kind for kind in found if kind.example.bytes is None):
        whole = uncounted.setdefault(kind.example.transport, TrafficKind(kind.example))
        whole.exposed_us += kind.exposed_us
        whole.total_us += kind.total_us
    for transport, kind in uncounted.items():
        yield Fact("traffic", f"{transport}: bytes uncounted{_times(kind)}")
    yield Fact("pipeline", _bubble(audit))


def period(kind: TrafficKind) -> str:
    return "a step" if kind.example.steps else "in the trace"


def _bubble(audit: Audit) -> str | None:
    """Words the longest wait of a stage, and the shortest: the others wait for that stage."""
    waits = exposed_us(row for row in audit.collectives if row.purpose == "pipeline")
    if not any(waits.values()) or any(rank.shares_gpu for rank in audit.ranks):
        return None
    steps = step_times(audit, "measured")
    least, most = min(waits, key=waits.__getitem__), max(waits, key=waits.__getitem__)

    def wait(rank: int) -> str:
        share = f" ({waits[rank] / steps[rank]:.0%})" if rank in steps else ""
        return f"{duration(waits[rank])}{share} on rank {rank}"

    busiest = f", and {wait(least)}, which waits least" if least != most else ""
    return f"bubbles and transfers take {wait(most)}{busiest}"


def as_json(row: Collective) -> dict[str, object]:
    hidden = None if row.total_us is None else max(row.total_us - (row.exposed_us or 0), 0)
    totals = {"calls": row.calls, "bytes": row.bytes, "exposed_us": row.exposed_us}
    fields: dict[str, object] = {key: getattr(row, key) for key in _JSON_KEYS}
    for key, total in (totals | {"hidden_us": hidden}).items():
        mean = round(row.per_step(total), 3)
        fields[key] = None if total is None else int(mean) if mean.is_integer() else mean
    return fields | {"steps": row.steps, "counted": row.bytes is not None}


def _times(kind: TrafficKind) -> str:
    return "; {} exposed, {} hidden".format(*kind.times) if kind.times else ""
