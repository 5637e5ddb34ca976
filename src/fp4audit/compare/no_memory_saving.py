"""In `compare`: the memory saving that the formats predict is missing.

Equal memory under NVFP4 and MXFP8 is often taken for a sign that FP4 did not run. By itself it
proves nothing: parameters, gradients and optimizer states keep their types, and a quantized weight
is usually one copy more. A healthy FP8 run can need more memory than BF16.

So the rule first adds up what each run's linear layers hold for the backward pass, from their
shapes and the precisions that they ran in, and leaves out whatever might not lower the peak. It
fires if that saving is over `min_peak_share` of the base's peak, and neither torch's allocator nor
NVML shows `min_realised_share` of it. Whether FP4 ran is the business of `precision-fallback`.
"""

from fp4audit.compare.results import Comparison
from fp4audit.verdict.finding import Finding, Results

RULE = "no-memory-saving"


def check(result: Comparison) -> Results:
    limits, peaks = result.settings.of(RULE), result.memory.peaks
    least_saving = result.memory.least_saved_bytes or 0
    if not peaks or least_saving <= limits["min_peak_share"] * min(p.base_bytes for p in peaks):
        return
    if max(peak.saved_bytes for peak in peaks) < limits["min_realised_share"] * least_saving:
        yield Finding(
            RULE,
            f"the formats should save at least {_mib(least_saving)}, which the peak does not show",
            cause="wider copies are kept too, or the peak lies outside the forward pass",
            evidence=tuple(
                f"{peak.meter} peak {_mib(peak.base_bytes)} in the base, "
                f"{_mib(peak.candidate_bytes)} in the candidate"
                for peak in peaks
            ),
            fix="look for save_original_input, and for a peak while loading or in the optimizer",
        )


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
