"""A shape or a setting forced a slow quantization path.

Transformer Engine fuses NVFP4's Hadamard transform with the cast only for BF16 tensors whose rows
are a multiple of 64 and whose columns are a multiple of 128, and only on Blackwell. Each
expert of a grouped layer needs 128 rows. Its
tuned FP8 and NVFP4 casts need both to be multiples of 32. Otherwise it silently runs several
kernels, or a generic one.

The slow kernels are recognised in the trace. They are reported if the casts of the passes that use
them take `min_step_share` of the GPU's busy time.

Slow casts that belong to no layer are reported from `min_outside_share` on. Under Megatron's
`--fp8-param-gather` with delayed or current scaling on Hopper, the optimizer casts and transposes
each master weight as a single row, which only the generic kernel can do.
"""

from collections import defaultdict

from fp4audit.audit.model import Gemm, Kernel
from fp4audit.data import load_rules
from fp4audit.figures.budget import kernel_times
from fp4audit.kernels.classifier import Classifier
from fp4audit.kernels.families import kernel_family
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results, Where, quoted_lines
from fp4audit.wording import count, duration, short_kernel, some

RULE = "unfused-quantization"
NEEDS = ("probe",)
TIMED = True
_KEYS = ("name", "other_causes", "tokens", "features", "expert_tokens")
_PATHS = {row["tag"]: row for row in load_rules("alignment")["limit"] if "tag" in row}


def check(case: Case) -> Results:
    classifier = Classifier(case.settings.kernels)
    yield from _in_layers(case, classifier)
    yield from _outside_layers(case, classifier)


def _in_layers(case: Case, classifier: Classifier) -> Results:
    audit = case.audit
    by_path: dict[str, list[Gemm]] = defaultdict(list)
    for gemm in audit.gemms:
        if gemm.slow_cast:
            for path in classifier.classify(gemm.slow_cast).tags & _PATHS.keys():
                by_path[path].append(gemm)
    ranks = {rank.rank: rank for rank in audit.ranks}
    for path, gemms in by_path.items():
        rank = ranks[gemms[0].rank]
        casts = sum(gemm.total_quantize_us for gemm in gemms if gemm.rank == rank.rank)
        if casts < case.settings.of(RULE)["min_step_share"] * (rank.busy_us or 0):
            continue
        name, otherwise, *multiples = map(_PATHS[path].__getitem__, _KEYS)
        paddings = some(padding for gemm in gemms for padding in _paddings(gemm, *multiples))
        where = Where.of(gemms)
        yield Finding(
            RULE,
            f"{count(len(where.modules), 'layer')} took {name}",
            where,
            cause="a dimension is misaligned"
            if paddings
            else "the shapes are aligned, so a setting is the cause",
            evidence=(
                f"executed as {short_kernel(gemms[0].slow_cast)}",
                *quoted_lines(audit, "slow-path"),
            ),
            cost=f"their casts take {duration(casts / (rank.steps or 1))} a step (measured)",
            fix=f"pad {paddings}" if paddings else otherwise,
            lost_us=casts / (rank.steps or 1),
        )


def _outside_layers(case: Case, classifier: Classifier) -> Results:
    audit = case.audit
    of_layers = {(gemm.rank, gemm.slow_cast) for gemm in audit.gemms if gemm.slow_cast}
    explained = {(rank, tag) for rank, name in of_layers for tag in classifier.classify(name).tags}
    ranks = {rank.rank: rank for rank in audit.ranks}
    by_path: dict[tuple[str, bool], dict[int, list[Kernel]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for kernel in audit.kernels:
        for path in _PATHS.keys() & kernel.tags.split() if kernel.tags else ():
            if (in_optimizer := kernel.role == "optimizer") or (kernel.rank, path) not in explained:
                by_path[path, in_optimizer][kernel.rank].append(kernel)
    least_share = case.settings.of(RULE)["min_outside_share"]
    for (path, in_optimizer), kernels in by_path.items():
        times = {rank: sum(kernel.total_us for kernel in own) for rank, own in kernels.items()}
        if not (slow := [r for r in times if times[r] >= least_share * (ranks[r].busy_us or 0)]):
            continue
        worst = ranks[max(slow, key=times.__getitem__)]
        words = case.stack.words("generic-optimizer-casts" if in_optimizer else "loose-casts")
        own = kernels[worst.rank]
        time = sum(t.us for t in kernel_times(audit, worst.rank) if t.kernel in own)
        cost = f"{duration(time)} of {duration(worst.step_busy_us)} of kernels a step (measured)"
        yield Finding(
            RULE,
            f"casts {'in the optimizer' if in_optimizer else 'outside the layers'} "
            f"took {_PATHS[path]['name']}",
            Where(ranks=tuple(sorted(slow))),
            cause=words["text"],
            evidence=(f"executed as {kernel_family(own[0].name)}",),
            cost=None if worst.shares_gpu else cost,
            fix=words["fix"],
            brief_fix=words["brief_fix"],
            lost_us=time,
        )


def _paddings(gemm: Gemm, token_multiple: int, feature_multiple: int, per_expert: int) -> list[str]:
    tokens, inputs, outputs = gemm.forward_shape
    paddings = [
        f"{name} from {size} to {size + -size % multiple} (a multiple of {multiple})"
        for name, size, multiple in (
            ("tokens", tokens if gemm.groups == 1 else None, token_multiple),
            ("in_features", inputs, feature_multiple),
            ("out_features", outputs, feature_multiple),
        )
        if size and size % multiple
    ]
    if gemm.groups > 1 and not paddings:
        return [f"each expert's tokens to a multiple of {per_expert}"]
    return paddings
