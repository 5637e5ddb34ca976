"""The shapes that an audited job ran, and what one of its steps took."""

from collections import defaultdict

from fp4audit.audit.model import Audit, Gemm
from fp4audit.bench.alignment import EXPERT_PADDING, padded_for_experts
from fp4audit.bench.recipes import PASSES
from fp4audit.bench.record import Job, JobGemm, Shape, Workload
from fp4audit.errors import InputError
from fp4audit.figures.pace import paces, power_capped_ranks
from fp4audit.figures.ranks import busiest_rank, timed_steps
from fp4audit.policy.intent import Intent
from fp4audit.policy.settings import Settings
from fp4audit.render.summary import rehearsed
from fp4audit.wording import fold, some

# Tokens, inputs, outputs, experts, and why the layers stay high.
_Key = tuple[int, int, int, int, str | None]


def workload_of_audit(audit: Audit, settings: Settings) -> Workload:
    timed = timed_steps(audit)
    rank = busiest_rank(audit, timed)
    steps, own = rank.steps or 1, [gemm for gemm in audit.gemms if gemm.rank == rank.rank]
    groups = _group(own, Intent(audit, settings))
    if not groups:
        raise InputError("it holds no linear layer with a known shape; make it with `check`")
    shapes: dict[str, Shape] = {}
    kernels: list[JobGemm] = []
    for (tokens, inputs, outputs, experts, kept_high), gemms in groups.items():
        name = some(fold(gemm.module or "" for gemm in gemms), 2)
        if name in shapes:
            name += f" ({tokens}x{inputs}x{outputs})"
        calls = dict.fromkeys(PASSES, 0.0)
        for gemm in gemms:
            calls[gemm.base_pass] += gemm.calls / steps
        shapes[name] = Shape(name, tokens, inputs, outputs, calls, experts, kept_high)
        kernels += _kernels(name, gemms, steps)
    pace = paces(audit, settings.host_bound_at).get(rank.rank)
    is_capped = rank.rank in power_capped_ranks(audit)
    job = Job(
        audit.run.gpu,
        gpus=audit.run.world_size or len(audit.ranks),
        step_us=pace.step_us if pace else None,
        busy_us=rank.step_busy_us if rank.busy_us and rank.steps else None,
        gemms=kernels,
        steady=rank.rank in timed,
        graphed=any(gemm.captured for gemm in own),
        late_launch_share=rank.late_launch_share,
        power_capped=bool(pace and not pace.is_host_bound and is_capped),
    )
    notes = []
    if len(audit.ranks) > 1:
        notes.append(f"The shapes are those of rank {rank.rank}, the busiest.")
    if any(shape.experts > 1 for shape in shapes.values()):
        notes.append(f"Experts get their mean tokens, padded to a multiple of {EXPERT_PADDING}.")
    if cast := rehearsed(audit):
        notes.append(f"The audit is a rehearsal of {cast}: its step is the computing alone.")
    if audit.run.constructed:
        notes.append(f"The audit is CONSTRUCTED: {audit.run.constructed}")
    notes += [f"The audit lacks evidence: {gap.message}" for gap in audit.gaps]
    return Workload(audit.run.command or "an audit", list(shapes.values()), job=job, notes=notes)


def _group(gemms: list[Gemm], intent: Intent) -> dict[_Key, list[Gemm]]:
    groups: dict[_Key, list[Gemm]] = defaultdict(list)
    for gemm in gemms:
        layer = intent.layer_of(gemm)
        tokens, inputs, outputs = gemm.forward_shape
        is_linear = layer is not None and layer.kind == "linear" and gemm.pass_ != "unknown"
        if is_linear and tokens and inputs and outputs:
            tokens = padded_for_experts(tokens, gemm.groups) if gemm.groups > 1 else tokens
            groups[tokens, inputs, outputs, gemm.groups, intent.of(gemm).exempt].append(gemm)
    return groups


def _kernels(shape: str, gemms: list[Gemm], steps: int) -> list[JobGemm]:
    alike: dict[tuple[str, str, str | None, str | None], list[Gemm]] = defaultdict(list)
    for gemm in gemms:
        if gemm.gemm_us and gemm.calls:
            alike[gemm.base_pass, gemm.executed, gemm.scaling, gemm.kernel].append(gemm)
    kernels = []
    for key, rows in alike.items():
        calls = sum(gemm.calls for gemm in rows)
        time = sum(gemm.total_gemm_us for gemm in rows) / calls
        flops = sum(gemm.calls * (gemm.flops or 0) for gemm in rows) / calls
        kernels.append(JobGemm(shape, *key, calls / steps, round(time, 2), flops))
    return sorted(kernels, key=lambda kernel: PASSES.index(kernel.pass_))
