"""The figure that a report ends with: what the whole step gains, and what holds it back."""

from collections.abc import Iterator
from dataclasses import asdict

from fp4audit.figures.communication import has_peers
from fp4audit.figures.costs import MATERIAL_SHARE
from fp4audit.figures.whole_step import WholeStep
from fp4audit.precision import UNKNOWN, is_low
from fp4audit.verdict.finding import Unjudged
from fp4audit.verdict.holdbacks import holdbacks
from fp4audit.verdict.judge import Report
from fp4audit.wording import duration

_JSON_KEYS = (
    *("rank", "step_us", "bf16_step_us", "gain"),
    *("tflops", "peak_share", "tokens_per_second"),
)


class Closing:
    def __init__(self, report: Report) -> None:
        self._report, found = report, report.whole_step
        self.step = found if isinstance(found, WholeStep) else None
        self.withheld = found.reason if isinstance(found, Unjudged) else None
        is_meant = self.step and (self.step.low_gemm_us or is_low(report.intent.default.precision))
        self.holdbacks = holdbacks(report, self.step) if self.step and is_meant else []

    @property
    def gain(self) -> str:
        return f"{self.step.gain.expected:.2f}x" if self.step else "not estimated"

    @property
    def basis(self) -> str:
        if (step := self.step) is None:
            return self.withheld or ""
        if not (step.low_gemm_us or step.casts_us.high):
            return "no low-precision GEMM was seen"
        return f"estimated, {step.gain.low:.2f}x to {step.gain.high:.2f}x"

    def rows(self) -> list[tuple[str, str]]:
        """Labels and values, the most telling first."""
        if self.step is None:
            return [("gain", f"{self.gain}: {self.basis}")] if self._report.audit.gemms else []
        of_rank = f" of rank {self.step.rank.rank}" if len(self._report.audit.ranks) > 1 else ""
        what = "the computing" if self._report.audit.rehearsal else "the whole step"
        rows = [("gain", f"{self.gain} BF16 for {what}{of_rank} ({self.basis})")]
        rows += [("gain", caveat) for caveat in self._caveats(self.step)]
        rows += [("held back", f"{duration(h.us)} {h.what}: {h.fix}") for h in self.holdbacks]
        if rates := "; ".join(_rates(self.step)):
            rows.append(("achieved", rates + " on this rank" * has_peers(self._report.audit)))
        return rows

    def document(self) -> dict[str, object]:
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
        yield f"{step.tokens_per_second:,.0f} tokens/s"
