"""Makes one job of traces, summaries and logs, so that no GEMM is counted twice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fp4audit.attribution.from_text import CUBLASLT_LOG, PROFILER_TABLE, SUMMARY
from fp4audit.attribution.unrecognised import unrecognised_kernels
from fp4audit.audit.model import Audit, Gap, Kernel, Note
from fp4audit.figures.costs import by_rank, precision_shares
from fp4audit.kernels.names import is_cut
from fp4audit.loading.merge import merge
from fp4audit.loading.sources import Part
from fp4audit.precision import BITS, is_low
from fp4audit.wording import some, spans

# A log weighs work by shapes and a trace often by time, so their shares differ somewhat.
_LARGEST_DISAGREEMENT = 0.15


def assemble(traces: Sequence[Part], logs: Sequence[Part]) -> Audit:
    """Makes the traces' processes the ranks of a job. Logs give GEMMs only where no trace does."""
    counted = _without_repeats(traces)
    if not any(part.audit.gemms for part in counted):
        counted += [log for log in logs if log.audit.gemms]
    counted = counted or list(logs[:1])
    job = merge(_numbered(counted))
    job.run.command = some((part.path.name for part in (*traces, *logs)), 3)
    repeats = [part for part in traces if not any(part is other for other in counted)]
    job.add_remarks(_files(job, counted, repeats))
    job.add_remarks(unrecognised_kernels(job))
    job.add_remarks(_limits_of_logs(job, traces, logs))
    return job


def _without_repeats(traces: Sequence[Part]) -> list[Part]:
    """Keeps the most detailed of a report, its export and its summary, which are one recording."""
    kept: list[Part] = []
    for part in sorted(traces, key=lambda part: part.audit.run.source in (SUMMARY, PROFILER_TABLE)):
        others = (other for other in kept if other.format is not part.format)
        repeats = _is_excerpt if part.audit.run.source == PROFILER_TABLE else _same_kernels
        if not any(repeats(part.audit.kernels, other.audit.kernels) for other in others):
            kept.append(part)
    return kept


def _same_kernels(these: list[Kernel], those: list[Kernel]) -> bool:
    calls, time = (
        [sum(getattr(kernel, column) for kernel in kernels) for kernels in (these, those)]
        for column in ("calls", "total_us")
    )
    # A spreadsheet may have rounded the times.
    return calls[0] == calls[1] > 0 and math.isclose(time[0], time[1], rel_tol=1e-5)


def _is_excerpt(listed: list[Kernel], traced: list[Kernel]) -> bool:
    """Whether a printed table, whose names may be cut, lists a part of a trace's kernels."""

    def is_traced(row: Kernel) -> bool:
        if is_cut(row.name):
            start = row.name.rstrip(".")
            return row.calls <= sum(each.calls for each in traced if each.name.startswith(start))
        return row.calls == sum(each.calls for each in traced if each.name == row.name)

    return all(map(is_traced, listed))


def _numbered(parts: Sequence[Part]) -> Iterator[tuple[str, Audit]]:
    """Numbers the ranks. Those that state none follow the rest, and so fill no rank's absence."""
    stated = [
        max(part.rank + len(part.audit.ranks), part.audit.run.world_size or 0)
        for part in parts
        if part.rank is not None
    ]
    free = max(stated, default=0)
    for part in sorted(parts, key=lambda part: not part.audit.ranks):
        audit, first = part.audit, free if part.rank is None else part.rank
        free += len(audit.ranks) if part.rank is None else 0
        for rows in (
            audit.ranks,
            audit.layers,
            audit.gemms,
            audit.kernels,
            audit.collectives,
            audit.timelines,
        ):
            for row in rows:
                row.rank += first
        if len(parts) > 1:
            audit.gaps = [replace(g, message=f"{part.path.name}: {g.message}") for g in audit.gaps]
        yield str(part.path), audit


def _files(job: Audit, counted: Sequence[Part], repeats: Sequence[Part]) -> Iterator[Gap | Note]:
    with_ranks = [part for part in counted if part.audit.ranks]
    if len(with_ranks) > 1:
        origins = (
            f"{spans(rank.rank for rank in part.audit.ranks)} from {part.path.name}"
            for part in with_ranks
        )
        yield Note(f"Ranks: {some(origins, 8)}.")
    for part in repeats:
        yield Note(f"{part.path.name} is of the same recording as another file; counted once.")
    multiplying = {gemm.rank for gemm in job.gemms}
    for part in with_ranks if job.gemms else []:
        idle = [rank.rank for rank in part.audit.ranks if rank.rank not in multiplying]
        if not part.audit.gemms:
            yield Gap(f"{part.path.name} holds no GEMM.", "Capture whole training steps there.")
        elif idle:  # a launcher or a data loader
            yield Note(f"Rank {spans(idle)} ran kernels, but no GEMM.")


def _limits_of_logs(
    job: Audit, traces: Sequence[Part], logs: Sequence[Part]
) -> Iterator[Gap | Note]:
    with_gemms = [log for log in logs if log.audit.run.source == CUBLASLT_LOG]
    if not (traces or with_gemms):
        yield Gap(
            "The log shows no GEMM. Transformer Engine's tells only of attention and of warnings.",
            "Give a trace beside it, or a log made with CUBLASLT_LOG_LEVEL=2.",
        )
    elif any(part.audit.gemms for part in traces):
        for log in with_gemms:
            yield second_witness(job, log)
    elif with_gemms:
        yield Note(
            "The log has the operands that cuBLASLt was given. It has no times, and no GEMM of "
            "another library or of a CUDA graph's replay."
        )


def second_witness(job: Audit, log: Part) -> Gap | Note:
    logged, traced = (_wide_share(audit, job) for audit in (log.audit, job))
    # A log of nothing but wide GEMMs may be of a job whose narrow ones use another library.
    sees_all = any(is_low(gemm.executed) for gemm in log.audit.gemms)
    if sees_all and logged - traced > _LARGEST_DISAGREEMENT:
        return Gap(
            f"{log.path.name} has {logged:.0%} of its GEMM work above the trace's lowest "
            f"precision, but the trace only {traced:.0%}.",
            "Judge each file alone, and check that they are of the same steps of the same run.",
        )
    return Note(f"GEMMs are counted from the trace; {log.path.name} is only a second witness.")


def _wide_share(audit: Audit, job: Audit) -> float:
    shares = precision_shares(by_rank(audit.gemms))
    narrowest = min(BITS.get(gemm.executed, 32) for gemm in job.gemms)
    return sum(share for name, share in shares.items() if BITS.get(name, 0) > narrowest)
