"""Estimates a BF16 job's whole step under each recipe, and the campaign that it adds up to."""

from dataclasses import dataclass
from typing import NamedTuple

from fp4audit.bench.figures import Timings
from fp4audit.bench.recipes import AUTOCAST, BF16, MODES, PRE_QUANTIZED, RECIPES
from fp4audit.bench.record import Job, JobGemm, Timing, Workload
from fp4audit.bench.results import Campaign, Projection
from fp4audit.figures.costs import peak_speed
from fp4audit.figures.pace import Pace, Range
from fp4audit.policy.settings import Settings
from fp4audit.precision import BITS, is_low

_US_PER_HOUR = 3600e6


@dataclass
class _Change:
    """What a recipe does to one step's linear layers."""

    gpu_us: float = 0.0  # added; a gain is negative
    doubt_us: float = 0.0
    host_us: float = 0.0  # added
    launch_us: float = 0.0  # all that launching them takes


class _TimedGemm(NamedTuple):
    """A GEMM of the job, and the benchmark's times for it in BF16 and under a recipe."""

    gemm: JobGemm
    bf16_layer: Timing
    bf16_kernel: Timing
    layer: Timing
    kernel: Timing

    @property
    def scaled_us(self) -> float:
        """The job's GEMM under the recipe. Its clock differs, so only the ratio carries over."""
        return self.gemm.gemm_us * self.kernel.us / self.bf16_kernel.us

    @property
    def casts_us(self) -> float:
        """The casts' time as measured. They are bound by memory, whose clock does not change."""
        return max(self.layer.us - self.kernel.us, 0.0)


def obstacle(workload: Workload, timings: Timings) -> str | None:
    """Why this job's step cannot be projected."""
    job = workload.job
    if job is None:
        return "there is no audit"
    if any(is_low(gemm.precision) for gemm in job.gemms):
        return "the job already runs in low precision; audit it in BF16, or use `compare`"
    if not (job.step_us and job.busy_us):
        return "the audit has no untraced steps"
    if not job.steady:
        return "the audit's times are few or unsteady; record it with the GPU to itself"
    if job.gpu != timings.gpu:
        return f"the job ran on {job.gpu or 'an unknown GPU'}, and the benchmark on {timings.gpu}"
    for shape in workload.shapes:
        if not (shape.kept_high or any(timings.of(shape.name, BF16, mode) for mode in MODES)):
            return f"{shape.name} was not timed"
    if not any(_change(job, recipe, timings) for recipe in RECIPES if recipe != BF16):
        return "none of the job's 16-bit layers was timed in a low precision in both modes"
    return None


def project(workload: Workload, timings: Timings, campaign: Campaign | None) -> list[Projection]:
    job = workload.job
    if obstacle(workload, timings) or job is None or not (job.step_us and job.busy_us):
        return []
    pace = Pace(job.step_us, job.busy_us, Settings().host_bound_at, job.late_launch_share)
    projections = []
    for recipe in RECIPES:
        change = _Change() if recipe == BF16 else _change(job, recipe, timings)
        if change:
            step, limited_by = _step(pace, change)
            totals = _totals(step, campaign, job.gpus) if campaign else ()
            projections.append(
                Projection(recipe, step, pace.step_us / step.expected, limited_by, *totals)
            )
    return projections


def _change(job: Job, recipe: str, timings: Timings) -> _Change | None:
    timed = []
    for gemm in job.gemms:
        found = [
            passes[gemm.pass_]
            for name in (BF16, recipe)
            for mode in (AUTOCAST, PRE_QUANTIZED)
            if (passes := timings.of(gemm.shape, name, mode))
        ]
        if len(found) == 4 and BITS.get(gemm.precision) == 16:
            timed.append(_TimedGemm(gemm, *found))
    if not timed:
        return None
    change, speed = _Change(), peak_speed(RECIPES[recipe].precision, job.gpu)
    clock_gain = _clock_gain(job, timed, speed)
    for each in timed:
        least_us = min(each.scaled_us, each.gemm.gemm_us / speed)
        _add(change, job, each, max(each.scaled_us / clock_gain, least_us) + each.casts_us)
    return change


def _add(change: _Change, job: Job, timed: _TimedGemm, expected_us: float) -> None:
    gemm, layer, bf16_layer = timed.gemm, timed.layer, timed.bf16_layer
    change.gpu_us += gemm.calls * (expected_us - gemm.gemm_us)
    # The benchmark's own time is the other fair guess, and each of its rounds a little different.
    noise_us = (max(layer.round_us) - min(layer.round_us)) / 2
    change.doubt_us += gemm.calls * (abs(layer.us - expected_us) + noise_us)
    if not job.graphed and layer.host_us and bf16_layer.host_us:
        change.host_us += gemm.calls * max(layer.host_us - bf16_layer.host_us, 0.0)
        change.launch_us += gemm.calls * layer.host_us


def _clock_gain(job: Job, timed: list[_TimedGemm], speed: float) -> float:
    """How much faster a power-capped card's clock runs under a recipe than in the benchmark.

    It rises with the share of time in which the tensor cores rest. They never do in the benchmark,
    so the job's lead over it shows how steeply. A recipe leaves them 1 / `speed` of the work,
    however long its kernels and casts take.
    """
    job_us = sum(each.gemm.calls * each.gemm.gemm_us for each in timed)
    all_us = sum(gemm.calls * gemm.gemm_us for gemm in job.gemms)
    if not (job.power_capped and job.step_us and all_us < job.step_us):
        return 1.0
    lead = max(sum(each.gemm.calls * each.bf16_kernel.us for each in timed) / job_us - 1, 0.0)
    low_us = sum(each.gemm.calls * (each.scaled_us + each.casts_us) for each in timed)
    rest = 1 - all_us / job.step_us
    low_rest = 1 - (all_us - job_us + job_us / speed) / (job.step_us - job_us + low_us)
    return (1 + lead * low_rest / rest) / (1 + lead)


def _step(pace: Pace, change: _Change) -> tuple[Range, str]:
    """The changed step and what limits it. It is no shorter than launching its layers takes."""
    kernels = Range(change.gpu_us - change.doubt_us, change.gpu_us, change.gpu_us + change.doubt_us)
    step = pace.changed(kernels, Range.around(change.host_us))
    is_host = pace.is_host_bound or change.launch_us > step.expected
    expected_us = max(step.expected, change.launch_us)
    return Range.around(expected_us, step.low, step.high), "host" if is_host else "gpu"


def _totals(step: Range, campaign: Campaign, job_gpus: int) -> tuple[Range, Range, Range | None]:
    """Hours, GPU hours and cost. Each GPU does what the audited one did, however many there are."""
    hours = step * (campaign.total_steps / _US_PER_HOUR)
    gpu_hours = hours * (campaign.gpus or job_gpus)
    price = campaign.gpu_hour_price
    return hours, gpu_hours, None if price is None else gpu_hours * price
