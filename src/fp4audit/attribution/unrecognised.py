"""Weighs the kernels that no signature knows: any of them may be a GEMM in 16 bits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fp4audit.audit.model import UNKNOWN_KERNELS, Audit, Gap, Kernel, Note
from fp4audit.figures.costs import MATERIAL_SHARE, by_rank
from fp4audit.precision import nominal_speed
from fp4audit.probe.events import Instructions
from fp4audit.wording import duration, fold, short_kernel, some

# From this share of the work on, they could fail a process all by themselves.
_DECISIVE_SHARE = 0.20
_NO_PRODUCT = "no-product"


def tag_those_without_products(kernels: Iterable[Kernel], read: Sequence[Instructions]) -> None:
    """Marks the kernels whose code was read, and multiplies matrices in none of its variants."""
    names = {each.kernel for each in read} - {each.kernel for each in read if each.precision}
    for kernel in kernels:
        if kernel.name in names and "unrecognised" in kernel.tags:
            kernel.tags = f"{_NO_PRODUCT} {kernel.tags}"


def unrecognised_kernels(job: Audit) -> Iterator[Gap | Note]:
    """Say what share they take. A weight that no known GEMM used makes them suspect."""
    unused = [weight.module for weight in job.unused_weights]
    kernels: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in job.kernels:
        # Plain sums can do a product's work too, which an unused weight would show.
        is_suspect = "unrecognised" in kernel.tags and (unused or _NO_PRODUCT not in kernel.tags)
        if kernel.role == "other" and is_suspect and kernel.total_us:
            kernels[kernel.rank].append(kernel)
    if not kernels:
        return
    time = {rank: sum(kernel.total_us for kernel in own) for rank, own in kernels.items()}
    work = {
        rank: sum(gemm.total_gemm_us * nominal_speed(gemm.executed) for gemm in gemms)
        for rank, gemms in by_rank(job.gemms).items()
    }
    # A process without GEMMs, such as a data loader, is weighed against the busiest one.
    most_work = max(work.values(), default=0.0)
    share = {rank: time[rank] / (time[rank] + work.get(rank, most_work)) for rank in kernels}
    rank = max(share, key=share.__getitem__)
    longest = sorted(kernels[rank], key=lambda kernel: -kernel.total_us)
    total = sum(kernel.total_us for kernel in job.kernels if kernel.rank == rank)
    where = f" on rank {rank}" if len(job.ranks) > 1 else ""
    message = (
        f"Kernels of unknown purpose take {duration(time[rank])}, {time[rank] / total:.1%} of "
        f"kernel time{where}: {some((short_kernel(kernel.name) for kernel in longest), 2)}."
    )
    if unused:
        message += f" No known GEMM used the weights of {some(fold(unused), 2)}."
    if job.gemms and share[rank] > (MATERIAL_SHARE if unused else _DECISIVE_SHARE):
        fix = "They may be GEMMs: add their signatures to fp4audit.toml."
        yield Gap(message, fix, UNKNOWN_KERNELS)
    else:
        yield Note(message, topic=UNKNOWN_KERNELS)


def weigh_again(job: Audit) -> None:
    """Replace what was said of such kernels, now that some have a signature."""
    job.gaps = [gap for gap in job.gaps if gap.topic != UNKNOWN_KERNELS]
    job.notes = [note for note in job.notes if note.topic != UNKNOWN_KERNELS]
    job.add_remarks(unrecognised_kernels(job))
