"""Joins the audits of several nodes into the audit of one job."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fp4audit.audit.model import SHARED_TABLES, Audit
from fp4audit.audit.store import TABLES
from fp4audit.errors import InputError
from fp4audit.loading.remarks import REMARK_TABLES, Remarks
from fp4audit.loading.same_job import Origin, other_jobs


def merge(parts: Iterable[tuple[str, Audit]]) -> Audit:
    """Joins audits, each paired with the name of its file, and refuses those of several jobs."""
    origins: list[Origin] = []
    if (merged := join(_of_one_job(parts, origins))) is None:
        raise InputError("no audit files were given")
    merged.gaps += [gap for gap in other_jobs(origins) if gap not in merged.gaps]
    return merged


def join(parts: Iterable[tuple[str, Audit]]) -> Audit | None:
    """The same for parts that are known to be of one job. None if there are none."""
    merged: Audit | None = None
    remarks = Remarks()
    shared: dict[str, dict[str, object]] = {t: {} for t in SHARED_TABLES if t not in REMARK_TABLES}
    for name, part in parts:
        if merged is None:
            merged = Audit(replace(part.run))
        merged.format = min(filter(None, (merged.format, part.format)), default=None)
        world_size = merged.run.world_size or part.run.world_size
        constructed = merged.run.constructed or part.run.constructed
        # A job that died as it started knows neither its GPU nor its libraries.
        run = merged.run if merged.ranks or not part.ranks else part.run
        merged.run = replace(run, world_size=world_size, constructed=constructed)
        remarks.add(name, part)
        for table, rows in shared.items():
            rows.update((repr(row), row) for row in getattr(part, table))
        for table in TABLES.keys() - SHARED_TABLES:
            getattr(merged, table).extend(getattr(part, table))
    if merged is not None:
        for table, rows in shared.items():
            setattr(merged, table, list(rows.values()))
        merged.ranks.sort(key=lambda rank: rank.rank)
        remarks.put_into(merged)
    return merged


def _of_one_job(
    parts: Iterable[tuple[str, Audit]], origins: list[Origin]
) -> Iterator[tuple[str, Audit]]:
    file_of_rank: dict[int, str] = {}
    world_size, are_rehearsals = None, set()
    for name, part in parts:
        origins.append(Origin.of(name, part))
        are_rehearsals.add(bool(part.rehearsal))
        if len(are_rehearsals) > 1:
            raise InputError(
                f"of {name} and the files before it, only one is a rehearsal. A rehearsal cannot "
                "stand in for a rank of a real run; set them side by side with `fp4audit compare`."
            )
        if len({world_size, part.run.world_size} - {None}) > 1:
            raise InputError(
                f"{name} is of a job with {part.run.world_size} ranks, the files before it of one "
                f"with {world_size}. Give the files of one job at a time."
            )
        world_size = world_size or part.run.world_size
        for rank in part.ranks:
            if rank.rank in file_of_rank:
                raise InputError(
                    f"{file_of_rank[rank.rank]} and {name} both hold rank {rank.rank}. Give the "
                    "files of one run at a time, or set two runs side by side with "
                    "`fp4audit compare`."
                )
            file_of_rank[rank.rank] = name
        yield name, part
