"""What a check can say."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from fp4audit.audit.model import PASSES, Audit, Gap, Gemm

# As a finding's severity: a warning, unless the rule's setting is higher.
AT_LEAST_WARNING = "at least warning"


@dataclass(frozen=True)
class Where:
    modules: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    source: str | None = None  # "train.py:12"

    @classmethod
    def of(cls, gemms: Iterable[Gemm]) -> "Where":
        gemms = list(gemms)
        passes = {gemm.pass_ for gemm in gemms}
        return cls(
            tuple(dict.fromkeys(gemm.module for gemm in gemms if gemm.module is not None)),
            tuple(name for name in PASSES if name in passes),
            tuple(sorted({gemm.rank for gemm in gemms})),
            next((gemm.source for gemm in gemms if gemm.source), None),
        )


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    where: Where = field(default_factory=Where)
    cause: str | None = None
    evidence: tuple[str, ...] = ()
    cost: str | None = None
    fix: str | None = None
    severity: str = "warning"  # replaced by the rule's setting
    brief_fix: str | None = None  # `fix` without its caveats and its waiver, where room is short
    step: int | None = None  # the first in which it was seen, if it began during the run
    lost_us: float = 0.0  # the time that it costs in a step, if that is known
    kind: str | None = None  # sets apart a rule's findings that `watch` follows each by itself


@dataclass(frozen=True)
class Unjudged:
    """The audit lacks what this rule needs. Unlike a gap, this does not rule out a pass."""

    reason: str


TOO_OLD = Unjudged("needs evidence that this older audit lacks; run `check` again")
Results = Iterator[Finding | Gap | Unjudged]


class _OfLayer(Protocol):
    rank: int
    module: str


def where_of_layers(audit: Audit, rows: Iterable[_OfLayer]) -> Where:
    """The place of whole layers, with no pass."""
    layers = {(row.rank, row.module) for row in rows}
    return replace(Where.of(g for g in audit.gemms if (g.rank, g.module) in layers), passes=())


def first_step(gemms: Iterable[Gemm]) -> int | None:
    """The step in which these changed their precision, if they did."""
    return min((gemm.since_step for gemm in gemms if gemm.since_step), default=None)


def since(gemms: Iterable[Gemm]) -> str:
    """The words for that step."""
    began = first_step(gemms)
    # No GEMM is seen in the steps just before an untraced window.
    if began and all(gemm.untraced and gemm.window for gemm in gemms):
        return f" from step {began} at the latest"
    return f" from step {began} on" if began else ""


def quoted_lines(audit: Audit, *kinds: str) -> tuple[str, ...]:
    """Transformer Engine's own words on a matter."""
    return tuple(f"TE: {line.text}" for line in audit.log_lines if line.kind in kinds)[:3]
