"""What the page of a comparison shows."""

import math
from collections.abc import Iterator
from typing import TextIO

from fp4audit.compare import numbers
from fp4audit.compare.results import Comparison, KernelChange, LayerChange, Side
from fp4audit.render.facts import gib, work
from fp4audit.render.html.charts import (
    BLANK,
    Axis,
    Bar,
    BarChart,
    LineChart,
    Segment,
    Series,
    timed,
    work_lane,
)
from fp4audit.render.html.page import Tile, write_page
from fp4audit.render.summary import tally
from fp4audit.wording import duration, fold, some, spans

_MOST_KERNEL_BARS, _MOST_LAYER_BARS = 10, 24
_SIDES = {"base": "base", "candidate": "candidate"}
_ARROW = "\N{RIGHTWARDS ARROW}"


def write(comparison: Comparison, out: TextIO) -> None:
    write_page(__package__, "page.html", _values(comparison), out)


def _values(comparison: Comparison) -> dict[str, object]:
    sides = _sides(comparison)
    constructed = (f"{role}: {side.constructed}" for role, side in sides if side.constructed)
    return {
        "verdict": comparison.verdict,
        "reason": _reason(comparison),
        "subject": ["compare", f"{comparison.base.name} {_ARROW} {comparison.candidate.name}"],
        "constructed": "; ".join(constructed),
        "tiles": list(_tiles(comparison)),
        "findings": comparison.findings,
        "gaps": comparison.gaps,
        "warnings": comparison.warnings,
        "waterfall": _waterfall(comparison),
        "kernels": _kernels(comparison.kernels),
        "work": _work(comparison),
        "layers": _layers(comparison.layers),
        "memory": _memory(comparison),
        "prediction": _prediction(comparison),
        "losses": _losses(comparison),
        "numbers": numbers.table(comparison.base, comparison.candidate),
        "absent": numbers.absent(comparison.base, comparison.candidate),
        "remarks": [
            *((role, " | ".join(filter(None, (s.name, s.command, s.gpu)))) for role, s in sides),
            *(("note", note) for note in (*_unplotted(comparison), *comparison.notes)),
        ],
    }


def _sides(comparison: Comparison) -> list[tuple[str, Side]]:
    return [("base", comparison.base), ("candidate", comparison.candidate)]


def _reason(comparison: Comparison) -> str:
    speed = [f"{comparison.speedup:.2f}x the base's speed"] if comparison.speedup else []
    doubt = ["but the runs may not be comparable"] if comparison.warnings else []
    doubt = ["the runs do unequal work"] if comparison.unequal_work else doubt
    return ", ".join([*speed, *tally(comparison.findings, bool(comparison.gaps)), *doubt])


def _tiles(comparison: Comparison) -> Iterator[Tile]:
    for role, side in _sides(comparison):
        step = duration(side.step_us) if side.step_us else "not timed"
        yield Tile(f"The {role}'s step", step, work(side.work_shares))
    if comparison.speedup:
        limit = comparison.max_slowdown
        gate = "of the whole step" if limit is None else f"may be {limit:g}% slower at most"
        yield Tile("Speedup", f"{comparison.speedup:.2f}x", gate)
    for peak in comparison.memory.peaks[:1]:
        yield Tile("Peak memory", _signed_gib(-peak.saved_bytes), f"by {_meter(peak.meter)}")


def _waterfall(comparison: Comparison) -> BarChart | None:
    if not comparison.waterfall:
        return None
    level = sum(part.base_us for part in comparison.waterfall)
    bars = [Bar("base", [[timed("base", "base", level)]], duration(level))]
    for part in (each for whole in comparison.waterfall for each in whole.parts or [whole]):
        change = _signed(part.change_us)
        colour = "lost" if part.change_us > 0 else "gained"
        lane = [
            Segment(BLANK, min(level, level + part.change_us)),
            Segment(colour, abs(part.change_us), f"{part.title}: {change}", change),
        ]
        times = f"{duration(part.base_us)} {_ARROW} {duration(part.candidate_us)}"
        so_far = f"{part.speedup_so_far:.2f}x" if part.speedup_so_far else ""
        bars.append(Bar(part.title, [lane], so_far, f"{times} ({change})"))
        level += part.change_us
    bars.append(Bar("candidate", [[timed("candidate", "candidate", level)]], duration(level)))
    return BarChart(bars, {"gained": "time gained", "lost": "time lost"})


def _kernels(changes: list[KernelChange]) -> BarChart | None:
    bars = [
        Bar(
            each.name,
            [
                [timed("base", "base", each.base_us)],
                [timed("candidate", "candidate", each.candidate_us)],
            ],
            _signed(each.change_us),
            f"{each.role}; {each.change}",
        )
        for each in changes[:_MOST_KERNEL_BARS]
    ]
    return BarChart(bars, _SIDES, len(changes) - len(bars)) if bars else None


def _work(comparison: Comparison) -> BarChart | None:
    lanes = {role: work_lane(side.work_shares) for role, side in _sides(comparison)}
    bars = [Bar(role, [lane]) for role, lane in lanes.items() if lane]
    legend = {part.colour: part.colour.upper() for lane in lanes.values() for part in lane}
    return BarChart(bars, legend) if bars else None


def _layers(changes: list[LayerChange]) -> BarChart | None:
    bars = [
        Bar(
            some(fold(change.modules), 2),
            [
                [timed("base", change.base, change.base_us)],
                [timed("candidate", change.candidate, change.candidate_us)],
            ],
            f"{change.speedup:.2f}x" if change.speedup else "",
            f"{change.base} {_ARROW} {change.candidate}"
            if change.changed_precision
            else change.base,
        )
        for change in changes[:_MOST_LAYER_BARS]
    ]
    return BarChart(bars, _SIDES, len(changes) - len(bars)) if bars else None


def _memory(comparison: Comparison) -> BarChart | None:
    bars = [
        Bar(
            f"by {_meter(peak.meter)}",
            [
                [Segment(role, size, f"{role}: {gib(size)}", gib(size))]
                for role, size in zip(_SIDES, (peak.base_bytes, peak.candidate_bytes), strict=True)
            ],
            _signed_gib(-peak.saved_bytes),
        )
        for peak in comparison.memory.peaks
    ]
    return BarChart(bars, _SIDES) if bars else None


def _prediction(comparison: Comparison) -> str:
    memory = comparison.memory
    if memory.predicted_bytes is None:
        return ""
    return (
        f"Estimated from the formats: {_signed_gib(-memory.predicted_bytes)}, of which "
        f"{_signed_gib(-(memory.weights_saved_bytes or 0))} in weights and "
        f"{_signed_gib(-(memory.inputs_saved_bytes or 0))} in saved inputs."
    )


def _losses(comparison: Comparison) -> LineChart | None:
    series = [
        Series(role, stroke, sorted(p for p in side.losses.items() if math.isfinite(p[1])))
        for (role, side), stroke in zip(_sides(comparison), ("dashed", "solid"), strict=True)
    ]
    if any(len(each.points) < 2 for each in series):
        return None
    steps, losses = zip(*(point for each in series for point in each.points), strict=True)
    margin = 0.1 * (max(losses) - min(losses))
    x = Axis(min(steps), max(steps), lambda step: f"step {step:g}", finest_step=1)
    y = Axis(min(losses) - margin, max(losses) + margin, lambda loss: f"{loss:.5g}")
    return LineChart(x, y, series)


def _unplotted(comparison: Comparison) -> Iterator[str]:
    for role, side in _sides(comparison):
        if steps := [step for step, loss in side.losses.items() if not math.isfinite(loss)]:
            yield f"The {role}'s loss is not finite in step {spans(steps)}."


def _meter(meter: str) -> str:
    return "torch's allocator" if meter == "allocator" else meter


def _signed(microseconds: float) -> str:
    return ("+" if microseconds > 0 else "") + duration(microseconds)


def _signed_gib(size: int) -> str:
    return f"{size / 2**30:+.2f} GiB"
