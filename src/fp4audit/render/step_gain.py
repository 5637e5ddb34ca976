"""What the whole step gains over BF16, and what holds it back."""

from collections.abc import Iterator
from dataclasses import asdict

from fp4audit.figures.communication import has_peers
from fp4audit.figures.costs import MATERIAL_SHARE
from fp4audit.figures.whole_step import WholeStep
from fp4audit.precision import UNKNOWN, is_low
from fp4audit.render.document import MINOR, USEFUL, Fact
from fp4audit.verdict.finding import Unjudged
from fp4audit.verdict.holdbacks import holdbacks
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration

_JSON_KEYS = (
    *("rank", "step_us", "bf16_step_us", "gain"),
    *("tflops", "peak_share", "tokens_per_second"),
)


class StepGain:
    def __init__(self, report: Report) -> None:
        self._report, found = report, report.whole_step
        self.step = found if isinstance(found, WholeStep) else None
        self.withheld = found.reason if isinstance(found, Unjudged) else None
        is_meant = self.step and (self.step.low_gemm_us or is_low(report.intent.default.precision))
        self.holdbacks = holdbacks(report, self.step) if self.step and is_meant else []

    def facts(self) -> Iterator[Fact]:
        audit, step = self._report.audit, self.step
        if step is None:
            if audit.gemms:
                yield Fact("gain", f"not estimated: {self.withheld}")
            return
        gain = f"{step.gain.expected:.2f}x"
        what = "the computing" if audit.rehearsal else "the whole step"
        of_rank = f" of rank {step.rank.rank}" if len(audit.ranks) > 1 else ""
        basis = f"estimated, {step.gain.low:.2f}x to {step.gain.high:.2f}x"
        if not (step.low_gemm_us or step.casts_us.high):
            basis = "no low-precision GEMM was seen"
        yield Fact("gain", f"{gain} BF16 for {what}{of_rank} ({basis})", figure=gain)
        yield from (Fact("gain", caveat) for caveat in self._caveats(step))
        for each in self.holdbacks:
            yield Fact("held back", f"{duration(each.us)} {each.what}: {each.fix}", USEFUL)
        if rates := "; ".join(_rates(step)):
            yield Fact("achieved", f"{rates} on this rank" if has_peers(audit) else rates, MINOR)

    def as_json(self) -> dict[str, object]:
        figures: tuple[object, ...] = (None,) * len(_JSON_KEYS)
        if step := self.step:
            times = (step.rank.rank, step.pace.step_us, asdict(step.bf16_step_us))
            rates = (step.tflops, step.peak_share, step.tokens_per_second)
            figures = (*times, asdict(step.gain), *rates)
        return dict(zip(_JSON_KEYS, figures, strict=True)) | {
            "withheld": self.withheld,
            "caveats": list(self._caveats(step)) if step else [],
            "held_back_by": [holdback._asdict() for holdback in self.holdbacks],
        }

    def _caveats(self, step: WholeStep) -> Iterator[str]:
        if step.low_gemm_us and (unreferenced := 1 - step.referenced_share) > 0.1:
            yield f"{unreferenced:.0%} of its low-precision GEMM time has no BF16 reference"
        gemms = self._report.by_rank.get(step.rank.rank, [])
        unknown_us = sum(gemm.total_gemm_us for gemm in gemms if gemm.executed == UNKNOWN)
        if unknown_us > MATERIAL_SHARE * (step.rank.busy_us or 0):
            time = duration(unknown_us / step.rank.steps)
            yield f"{time} of GEMMs of unknown precision count as BF16"
        if self._report.audit.rehearsal:
            yield "a rehearsal's step is its kernels alone, without communication or idle time"
        if step.rank.rank not in self._report.paces:
            yield "the step is a traced one, so it includes the profiler's cost"


def _rates(step: WholeStep) -> Iterator[str]:
    if step.tflops:
        peak = f", {step.peak_share:.1%} of the card's peak for them" if step.peak_share else ""
        yield f"{step.tflops:,.{0 if step.tflops >= 10 else 1}f} TFLOP/s in GEMMs{peak}"
    if step.tokens_per_second:
        yield f"{step.tokens_per_second:,.0f} tokens/s with any padding"
