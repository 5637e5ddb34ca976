"""What a run folder says of a rehearsal: which ranks were meant, and which stages there are."""

import re

from fp4audit.audit.model import Audit, Gap, RehearsedRank
from fp4audit.capture.redaction import without_paths
from fp4audit.capture.run_folder import Manifest
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord, RunFolder


def add_rehearsal(audit: Audit, folder: RunFolder, trainers: list[ProcessRecord]) -> None:
    plan, named = folder.manifest.plan, folder.manifest.rehearsed
    alone = {record.rank for record in trainers if record.of(events.Rehearsing)}
    if plan.rank is None and not alone:
        return
    seen = [each for record in folder.records for each in record.of(events.Stages)]
    stages = events.stage_ranks(seen)
    is_auto = plan.rank is not None and named is None
    own = alone if plan.rank is None else {plan.rank}
    meant = own | (stages if is_auto else set(named or ()))
    number = {rank: at for each in seen if each.declared for at, rank in enumerate(each.ranks)}
    audit.rehearsal = [
        RehearsedRank(rank, rank in meant, number.get(rank)) for rank in sorted(meant | stages)
    ]
    audit.run.world_size = plan.world_size or audit.run.world_size
    # No peer was waited for, so neither a collective's time nor a gap between kernels is real.
    audit.timelines.clear()
    for row in audit.collectives:
        row.total_us = row.exposed_us = None
    if not alone and any(record.steps for record in trainers):
        audit.gaps.append(
            Gap(
                "The job trained without a process group, so it was not one rank of many.",
                "Give it the flags that make it distributed, or leave out --rehearse.",
            )
        )


def crash_advice(manifest: Manifest, error: str) -> str | None:
    """Advises on the errors that mean something else in a rehearsal."""
    rank, named = manifest.plan.rank, manifest.rehearsed
    if rank is not None and "CUDA out of memory" in error:
        return f"Rank {rank} does not fit on this card, unless another process is using it."
    if named and 0 not in named and re.search("No such file|helpers_cpp", error):
        return "If rank 0 prepares that file, such as a data set's index, rehearse rank 0 too."
    if rank is not None and re.search(r"\b(nan|inf)\b", error, re.IGNORECASE):
        return "The stand-ins' values may be the cause. Rehearse with the job's check for it off."
    return None


def refusals(folder: RunFolder) -> list[Gap]:
    rank = folder.manifest.plan.rank
    who = "The job" if rank is None else f"Rank {rank}"
    return [
        Gap(f"{who} cannot be rehearsed: {without_paths(refusal.message)}.", refusal.fix)
        for record in folder.records
        for refusal in record.of(events.Refusal)
    ]
