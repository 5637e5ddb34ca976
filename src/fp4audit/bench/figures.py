"""From timings to the figures of a shape, a layer or a model."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fp4audit.bench.recipes import AUTOCAST, BF16, MODES, PASSES, PRE_QUANTIZED, RECIPES, bits_of
from fp4audit.bench.record import Measurement, Record, Shape, Timing
from fp4audit.bench.results import Figure
from fp4audit.figures.costs import peak_tflops
from fp4audit.precision import BITS


class Timings:
    """The measurements of a record that can be trusted."""

    def __init__(self, record: Record) -> None:
        self.gpu = record.gpu
        self._passes = {
            (each.shape, each.recipe, each.mode): each.passes
            for each in record.measurements
            if not problem_of(each)
        }

    def of(self, shape: str, recipe: str, mode: str) -> dict[str, Timing] | None:
        return self._passes.get((shape, recipe, mode))


def problem_of(measurement: Measurement) -> str | None:
    """Why a measurement is unfit. Only widths count: Blackwell runs block FP8 as MXFP8."""
    if measurement.problem:
        return measurement.problem
    for pass_, timing in measurement.passes.items():
        if timing.executed and BITS.get(timing.executed) != bits_of(measurement.recipe):
            return f"{pass_.title()} ran in {timing.executed.upper()}, as {timing.kernel}"
    return None


@dataclass
class _Sum:
    pass_us: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PASSES, 0.0))
    pass_flops: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PASSES, 0.0))
    rounds: list[list[float]] = field(default_factory=list)  # of each term
    confirmed: bool = True
    in_bf16: list[str] = field(default_factory=list)

    @property
    def us(self) -> float:
        return sum(self.pass_us.values())

    def add(self, shape: Shape, calls: Mapping[str, float], passes: dict[str, Timing]) -> None:
        for pass_, timing in passes.items():
            self.pass_us[pass_] += calls[pass_] * timing.us
            self.pass_flops[pass_] += calls[pass_] * shape.flops
            self.rounds.append([calls[pass_] * us for us in timing.round_us])
            self.confirmed &= timing.executed is not None


def shape_figures(shape: Shape, timings: Timings) -> list[Figure]:
    sums: dict[tuple[str, str], _Sum] = {}
    for mode in MODES:
        for recipe in RECIPES:
            if passes := timings.of(shape.name, recipe, mode):
                total = sums[recipe, mode] = _Sum()
                total.add(shape, dict.fromkeys(PASSES, 1), passes)
    return _figures(sums, timings.gpu)


def total_figures(shapes: Sequence[Shape], timings: Timings, per: int = 1) -> list[Figure]:
    """Sums all calls, divided by `per`. A shape counts in BF16 where a recipe does not run it."""
    sums: dict[tuple[str, str], _Sum] = {}
    for mode in MODES:
        for recipe in RECIPES:
            total, has_run = _Sum(), False
            for shape in shapes:
                if baseline := timings.of(shape.name, BF16, mode):
                    own = timings.of(shape.name, recipe, mode)
                    has_run |= own is not None
                    if own is None and not shape.kept_high:
                        total.in_bf16.append(shape.name)
                    total.add(shape, {p: n / per for p, n in shape.calls.items()}, own or baseline)
            if has_run:
                sums[recipe, mode] = total
    return _figures(sums, timings.gpu)


def fastest(figures: Iterable[Figure]) -> Figure | None:
    return min(figures, key=lambda figure: figure.total_us, default=None)


def in_mode(figures: Iterable[Figure], mode: str) -> list[Figure]:
    return [figure for figure in figures if figure.mode == mode]


def _figures(sums: dict[tuple[str, str], _Sum], gpu: str | None) -> list[Figure]:
    figures = []
    for (recipe, mode), own in sums.items():
        peers = {name: total for (name, peer_mode), total in sums.items() if peer_mode == mode}
        best_fp8 = min((t.us for name, t in peers.items() if bits_of(name) == 8), default=None)
        kernels = sums.get((recipe, PRE_QUANTIZED)) if mode == AUTOCAST and recipe != BF16 else None
        rounds = [sum(terms) for terms in zip(*own.rounds, strict=False)]
        tflops = sum(own.pass_flops.values()) / own.us / 1e6
        peak = peak_tflops(gpu, bits_of(recipe))
        fprop_us = own.pass_us["fprop"]
        figures.append(
            Figure(
                recipe,
                mode,
                own.pass_us,
                spread=(max(rounds) - min(rounds)) / 2 / statistics.median(rounds),
                tflops=tflops,
                peak_share=tflops / peak if peak else None,
                speedup={name: total.us / own.us for name, total in peers.items()},
                fprop_speedup={
                    name: total.pass_us["fprop"] / fprop_us
                    for name, total in peers.items()
                    if fprop_us
                },
                over_best_fp8=best_fp8 / own.us if best_fp8 else None,
                quantize_us=own.us - kernels.us if kernels and _match(own, kernels) else None,
                dgrad_to_fprop=_dgrad_to_fprop(own),
                confirmed=own.confirmed,
                in_bf16=tuple(own.in_bf16),
            )
        )
    return figures


def _match(one: _Sum, other: _Sum) -> bool:
    """Whether two sums cover the same work, so that their difference means something."""
    return (one.pass_flops, one.in_bf16) == (other.pass_flops, other.in_bf16)


def _dgrad_to_fprop(total: _Sum) -> float | None:
    """Dgrad's time over Fprop's for equal work: a job may recompute Fprop, or skip a Dgrad."""
    us, flops = total.pass_us, total.pass_flops
    if not (flops["fprop"] and flops["dgrad"]):
        return None
    return (us["dgrad"] / flops["dgrad"]) / (us["fprop"] / flops["fprop"])
