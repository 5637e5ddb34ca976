"""What the whole step gains over BF16: an estimate from the one run that was seen."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fp4audit.audit.model import Audit, Collective, Gemm, Rank
from fp4audit.figures.budget import KernelTime, kernel_times
from fp4audit.figures.communication import exposed_us, transfers
from fp4audit.figures.costs import MATERIAL_SHARE, peak_speed, peak_tflops
from fp4audit.figures.pace import NOTHING, Pace, Range
from fp4audit.precision import BITS, is_low

# A reference is a short burst, for which a power-capped card holds a higher clock than for a job.
_OF_A_REFERENCE = Range(0.97, 1.0, 1.12)
# The share of a card's nominal peak that large BF16 GEMMs reach.
_OF_THE_PEAK = 0.7
# A compiled norm or activation runs once for the amax and once for the cast, and in BF16 once.
_OF_A_FUSED_CAST = Range(0.0, 0.5, 1.0)
_FUSED_WORK = ("norm", "silu", "gelu", "relu", "sigmoid", "tanh", "erf", "softmax", "rsqrt")
# The wait before a cast includes some of its layer's own Python, and none of that after it.
_OF_THE_WAIT = Range(0.5, 1.0, 1.75)
_QUANTIZED_TRAFFIC = ("weights", "activations", "expert tokens")


@dataclass(frozen=True)
class WholeStep:
    """One step of `rank` beside its estimate in BF16. Times are microseconds."""

    rank: Rank
    pace: Pace
    kernels: list[KernelTime]
    low_gemm_us: float
    saved_us: Range  # by the GEMMs in low precision
    layer_casts_us: float
    casts_us: Range  # wherever they run
    scales_us: float  # waiting for amaxes and scales from other ranks
    launches_us: Range  # what launching the casts adds to the step
    bf16_step_us: Range
    referenced_share: float  # of `low_gemm_us`, that whose shapes were timed in BF16
    tflops: float | None
    peak_share: float | None
    tokens: float | None

    @property
    def gain(self) -> Range:
        return self.bf16_step_us * (1 / self.pace.step_us)

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens and self.tokens * 1e6 / self.pace.step_us


def whole_step(
    audit: Audit, rank: Rank, pace: Pace, is_head: Callable[[Gemm], bool]
) -> WholeStep | None:
    """Estimates a rank's step in BF16. None if its traced kernels do not fit into its step."""
    gemms = [gemm for gemm in audit.gemms if gemm.rank == rank.rank]
    kernels = kernel_times(audit, rank.rank)
    low = [gemm for gemm in gemms if is_low(gemm.executed) and gemm.gemm_us]
    low_us = sum(gemm.total_gemm_us for gemm in low)
    saved = sum((_saved(gemm, audit) * (gemm.calls / rank.steps) for gemm in low), NOTHING)
    casts = sum(map(_cast, kernels), NOTHING)
    launches = _OF_THE_WAIT * (pace.idle_us * _cast_idle_share(rank, kernels))
    attention_us = sum(each.us for each in kernels if "fp8" in each.kernel.tags.split())
    collectives = transfers(audit, rank.rank) if low else []
    scales_us = exposed_us(row for row in collectives if row.purpose == "scales")[rank.rank]
    # Some of that may still be a wait for another rank, which the next collective would inherit.
    spared = casts + Range(0.0, scales_us, scales_us)
    added = sum(map(_widened, collectives), saved + spared * -1 + Range(0.0, 0.0, attention_us))
    # Only the launches that were waited for were seen.
    all_launches = launches * (-1 / max(pace.host_share.expected, 0.01))
    if (bf16_step := pace.changed(added, all_launches)).low <= 0:
        return None
    tflops, peak_share = _throughput(gemms, audit, rank.steps * pace.step_us)
    return WholeStep(
        rank,
        pace,
        kernels,
        low_gemm_us=low_us / rank.steps,
        saved_us=saved,
        layer_casts_us=sum(gemm.total_quantize_us for gemm in gemms) / rank.steps,
        casts_us=casts,
        scales_us=scales_us,
        launches_us=launches,
        bf16_step_us=bf16_step,
        referenced_share=sum(g.total_gemm_us for g in low if g.bf16_us) / (low_us or 1),
        tflops=tflops,
        peak_share=peak_share,
        tokens=_tokens(gemms, rank.steps, is_head),
    )


def _saved(gemm: Gemm, audit: Audit) -> Range:
    """What one call would take longer in BF16. The tensor cores' own speedup is the limit."""
    own_us = gemm.gemm_us or 0.0
    most_us = own_us * peak_speed(gemm.executed, audit.run.gpu)
    if gemm.bf16_us:
        bf16 = _OF_A_REFERENCE * min(gemm.bf16_us, most_us)
        # Communication slowed it, and not its reference.
        bf16 = Range.around(bf16.expected, bf16.low, most_us) if gemm.overlapped else bf16
    elif gemm.flops and (peak := peak_tflops(audit.run.gpu, 16)):
        least_us = min(max(gemm.flops / peak / 1e6, own_us), most_us)
        expected_us = min(max(gemm.flops / peak / 1e6 / _OF_THE_PEAK, own_us), most_us)
        bf16 = Range(least_us, expected_us, most_us)
    else:
        bf16 = Range(own_us, (own_us + most_us) / 2, most_us)
    return bf16 + Range.around(-own_us)


def _cast(each: KernelTime) -> Range:
    """What BF16 would be spared of a kernel."""
    name = each.kernel.name
    if each.role != "quantization":
        return NOTHING
    is_fused = name.startswith("triton_") and any(word in name for word in _FUSED_WORK)
    return _OF_A_FUSED_CAST * each.us if is_fused else Range.around(each.us)


def _widened(row: Collective) -> Range:
    """What a quantized tensor's journey would add in BF16: twice the bytes, if they are 8-bit."""
    if row.purpose not in _QUANTIZED_TRAFFIC or not row.bits or row.bits >= 16:
        return NOTHING
    return Range.around(row.per_step(row.exposed_us), 0.0, row.per_step(row.total_us)) * (
        16 / row.bits - 1
    )


def _cast_idle_share(rank: Rank, kernels: list[KernelTime]) -> float:
    """The share of idle time before casts. For older audits it is guessed from the launches."""
    if rank.cast_idle_share is not None:
        return rank.cast_idle_share
    casts = sum(each.kernel.calls for each in kernels if each.role == "quantization")
    return casts / (sum(each.kernel.calls for each in kernels) or 1) / 2


def _throughput(
    gemms: list[Gemm], audit: Audit, window_us: float
) -> tuple[float | None, float | None]:
    """TFLOP/s, and the share of the time that the card's peak in each precision would take."""
    shaped = [gemm for gemm in gemms if gemm.flops and gemm.gemm_us]
    unshaped_us = sum(gemm.total_gemm_us for gemm in gemms if not gemm.flops)
    if not shaped or unshaped_us > MATERIAL_SHARE * sum(gemm.total_gemm_us for gemm in shaped):
        return None, None
    by_bits: Counter[int] = Counter()
    for gemm in shaped:
        by_bits[min(BITS.get(gemm.executed, 16), 16)] += gemm.calls * (gemm.flops or 0)
    tflops = {bits: flops / window_us / 1e6 for bits, flops in by_bits.items()}
    peaks = {bits: peak for bits in tflops if (peak := peak_tflops(audit.run.gpu, bits))}
    share = sum(tflops[bits] / peak for bits, peak in peaks.items())
    return sum(tflops.values()), share if len(peaks) == len(tflops) else None


def _tokens(gemms: list[Gemm], steps: int, is_head: Callable[[Gemm], bool]) -> float | None:
    """The rows that the output head trains on, if another layer trains on as many."""
    rows: Counter[str | None] = Counter()
    head = None
    for gemm in gemms:
        if gemm.pass_ == "fprop" and gemm.module and gemm.m and not gemm.forward_only:
            rows[gemm.module] += gemm.calls * gemm.m
            if is_head(gemm):
                head = gemm.module
    return rows[head] / steps if head and list(rows.values()).count(rows[head]) > 1 else None
