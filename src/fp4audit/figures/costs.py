"""The work and the time of GEMMs, by rank, layer and precision."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from fp4audit.audit.model import Gemm
from fp4audit.data import load_rules
from fp4audit.precision import BITS, LOW, nominal_speed

# A pass leaves no more than this of a process's GEMM work unexplained.
MATERIAL_SHARE = 0.02
LayerGemms = tuple[int, str, list[Gemm]]  # of one rank and module


class LayerCost(NamedTuple):
    """One step's time in the quantized passes of a layer."""

    rank: int
    module: str
    gemms: list[Gemm]
    gemm_us: float
    quantize_us: float
    bf16_us: float
    measured: bool  # otherwise `bf16_us` assumes that the GEMMs reach their nominal speedup

    @property
    def speedup(self) -> float:
        return self.bf16_us / (self.gemm_us + self.quantize_us)

    @property
    def is_overlapped(self) -> bool:
        return any(gemm.overlapped for gemm in self.gemms)

    @property
    def basis(self) -> str:
        return "measured" if self.measured else "estimated"


def by_rank(gemms: Iterable[Gemm]) -> dict[int, list[Gemm]]:
    grouped: dict[int, list[Gemm]] = defaultdict(list)
    for rank, rows in groupby(gemms, key=attrgetter("rank")):
        grouped[rank] += rows
    return grouped


def by_layer(gemms: Iterable[Gemm]) -> Iterator[LayerGemms]:
    for rank, rows in by_rank(gemms).items():
        modules: dict[str | None, list[Gemm]] = defaultdict(list)
        for gemm in rows:
            modules[gemm.module].append(gemm)
        yield from [(rank, module, own) for module, own in modules.items() if module is not None]


def layer_costs(
    layers: Iterable[LayerGemms], steps: Mapping[int, int], gpu: str | None
) -> Iterator[LayerCost]:
    """Sums each layer of the ranks in `steps`, in a plain loop: a job may have a million GEMMs."""
    speeds = {precision: peak_speed(precision, gpu) for precision in LOW}
    for rank, module, gemms in layers:
        low, gemm_us, quantize_us, bf16_us, peak_us, measured = [], 0.0, 0.0, 0.0, 0.0, True
        for gemm in gemms:
            if (time := gemm.gemm_us) and gemm.executed in speeds:
                low.append(gemm)
                calls, nominal_us = gemm.calls, time * speeds[gemm.executed]
                gemm_us += calls * time
                quantize_us += calls * (gemm.quantize_us or 0.0)
                peak_us += calls * nominal_us
                bf16_us += calls * (gemm.bf16_us or nominal_us)
                if not gemm.bf16_us:
                    measured = False
        # A gain beyond the tensor cores' own is a slow reference, not a fast layer.
        if bf16_us * gemm_us > peak_us * (gemm_us + quantize_us):
            bf16_us, measured = peak_us, False
        if gemm_us and (n := steps.get(rank)):
            yield LayerCost(rank, module, low, gemm_us / n, quantize_us / n, bf16_us / n, measured)


def work_shares(gemms: list[Gemm]) -> list[float]:
    """Each row's share of the work: by shapes if all are known, else by time at nominal speed."""
    work: list[float] = [g.calls * g.m * g.k * g.n for g in gemms if g.m and g.k and g.n]
    if len(work) < len(gemms):
        work = [gemm.total_gemm_us * nominal_speed(gemm.executed) for gemm in gemms]
    total = sum(work)
    return [part / total if total else 1 / len(work) for part in work]


def precision_shares(ranks: Mapping[int, list[Gemm]]) -> dict[str, float]:
    """The share of GEMM work in each precision, the largest first; the mean over ranks."""
    shares: dict[str, float] = defaultdict(float)
    for gemms in ranks.values():
        for gemm, share in zip(gemms, work_shares(gemms), strict=True):
            shares[gemm.executed] += share
    return {name: shares[name] / len(ranks) for name in sorted(shares, key=lambda n: -shares[n])}


def peak_tflops(gpu: str | None, bits: int) -> float | None:
    rows = (row for row in load_rules("gpus")["gpu"] if re.search(row["name"], gpu or ""))
    peaks: dict[str, float] = next((row["tflops"] for row in rows), {})
    return peaks.get(str(bits))


@cache
def peak_speed(precision: str, gpu: str | None) -> float:
    """Tensor-core throughput relative to BF16 on this card. A B300's FP4 is six times as fast."""
    own, bf16 = peak_tflops(gpu, BITS.get(precision, 16)), peak_tflops(gpu, 16)
    return round(own / bf16, 1) if own and bf16 else nominal_speed(precision)
