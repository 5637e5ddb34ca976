"""Each rehearsed rank's memory, computing and traffic, in the words that every format uses."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from fp4audit.figures.communication import size
from fp4audit.figures.links import load_of
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration, spans

_MOST_LINES = 4
# NCCL's buffers come on top, and ranks differ a little.
_TIGHT_SHARE = 0.9


@dataclass(frozen=True)
class RankFigures:
    """The figures of one rank. report.schema.json explains them."""

    rank: int
    stage: int | None
    memory_bytes: int | None
    computing_us: float | None
    sent_bytes: int
    estimated_traffic_us: float | None
    limiting_link: str | None


def ranks(report: Report) -> list[RankFigures]:
    audit, links = report.audit, report.settings.links
    stages = {each.number: each.stage for each in audit.rehearsal if each.stage is not None}
    found = []
    for rank in (rank for rank in audit.ranks if audit.rehearsal and rank.steps):
        rows = [row for row in audit.collectives if row.rank == rank.rank]
        times = load_of(rows, links.domain).least_us(links) if links else {}
        found.append(
            RankFigures(
                rank.rank,
                stages.get(rank.rank) if any(stages.values()) else None,
                max(rank.nvml_peak_bytes or 0, rank.allocator_peak_bytes or 0) or None,
                rank.step_busy_us if rank.busy_us and not rank.shares_gpu else None,
                round(sum(load_of((row for row in rows if row.op != "recv"), 1))),
                max(times.values(), default=None),
                max(times, key=times.__getitem__, default=None),
            )
        )
    return found


def lines(report: Report) -> Iterator[str]:
    shown = every = ranks(report)
    if len(every) > _MOST_LINES:
        largest = max(every, key=lambda each: each.memory_bytes or 0)
        telling = {every[0].rank, every[-1].rank, largest.rank, report.busiest_rank.rank}
        shown = [each for each in every if each.rank in telling]
    for rank in shown:
        name, *figures = (cell for cell in cells(report, rank) if cell)
        yield f"{name}: {', '.join(figures)}"
    if len(shown) < len(every):
        yield "No other rank needs more memory or time; -o report.html lists all."
    yield from _conclusions(report, every)


def cells(report: Report, rank: RankFigures) -> list[str]:
    card = report.audit.run.gpu_bytes
    memory = size(rank.memory_bytes or 0) + (f" of {size(card)}" if card else "")
    least_us = rank.estimated_traffic_us
    return [
        f"rank {rank.rank}" + (f" (stage {rank.stage})" if rank.stage is not None else ""),
        memory if rank.memory_bytes else "",
        f"computes {duration(rank.computing_us)}" if rank.computing_us else "",
        f"would send {size(rank.sent_bytes)}"
        + (f" in {duration(least_us)} or more (estimated)" if least_us else ""),
    ]


def _conclusions(report: Report, every: list[RankFigures]) -> Iterator[str]:
    audit = report.audit
    if report.settings.links and not audit.rehearsal:
        yield "--links is for a rehearsal, and this run is none."
    limit = _TIGHT_SHARE * (audit.run.gpu_bytes or float("inf"))
    if tight := [rank.rank for rank in every if (rank.memory_bytes or 0) > limit]:
        yield f"Rank {spans(tight, 4)} nearly fills the card, and NCCL's buffers come on top."
    if every and report.missing_ranks and not report.precision_gaps:
        yield (
            f"The stages of rank {spans(report.missing_ranks, 3)} were not rehearsed; "
            f"--rehearse auto/{audit.run.world_size} runs all."
        )
    busiest = next((each for each in every if each.rank == report.busiest_rank.rank), None)
    if busiest and (computing_us := busiest.computing_us):
        slowest = max(every, key=lambda rank: rank.estimated_traffic_us or 0)
        if least_us := slowest.estimated_traffic_us:
            link, share = slowest.limiting_link, least_us / computing_us
            yield (
                f"Faster GEMMs cannot help: {link} needs {share:.1f}x the computing time"
                if share >= 1
                else f"Faster GEMMs can help: {link} needs {share:.0%} of the computing time"
            ) + " (estimated, with perfect overlap)."


def as_json(report: Report) -> dict[str, object] | None:
    if not report.audit.rehearsal:
        return None
    links = report.settings.links
    return {
        "world_size": report.audit.run.world_size,
        "ranks": [asdict(rank) for rank in ranks(report)],
        "unrehearsed_stages": sorted(report.missing_ranks),
        "links": links and asdict(links),
    }


def unrecorded_ranks(report: Report) -> int:
    audit = report.audit
    if audit.rehearsal:
        return max((audit.run.world_size or 0) - len(audit.ranks), 0)
    return len(report.missing_ranks)
