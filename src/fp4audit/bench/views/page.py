"""What the page of a benchmark shows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from fp4audit.bench.figures import in_mode
from fp4audit.bench.recipes import AUTOCAST, BF16, MODES, PASSES, PRE_QUANTIZED, title
from fp4audit.bench.results import BenchResult, Figure, Projection, ShapeResult
from fp4audit.bench.views import cells
from fp4audit.render.html.charts import Bar, BarChart, Segment, timed
from fp4audit.render.html.page import Table, Tile, write_page
from fp4audit.wording import count, duration, short_kernel, some

_FIGURE_HEADINGS = (
    *("ms", "Fprop", "Dgrad", "Wgrad", "Total", "Spread", "TFLOP/s", "Of peak"),
    *("vs BF16", "vs FP8", "Casts", "Dgrad/Fprop"),
)
_MODE_TITLES = {AUTOCAST: "with casts", PRE_QUANTIZED: "pre-quantized"}
_KERNELS_ALONE = "the kernels alone, pre-quantized"


class Panel(NamedTuple):
    """A shape, a layer or the whole model under each recipe."""

    title: str
    lead: str
    chart: BarChart | None
    table: Table | None
    remarks: Sequence[tuple[str, str]] = ()


def write(result: BenchResult, out: TextIO) -> None:
    write_page(__package__, "page.html", _values(result), out)


def _values(result: BenchResult) -> dict[str, object]:
    record, workload = result.record, result.record.workload
    return {
        "advice": result.advice,
        "is_timed": any(shape.figures for shape in result.shapes),
        "is_confirmed": all(f.confirmed for shape in result.shapes for f in shape.figures),
        "subject": list(filter(None, ("bench", workload.origin, record.gpu))),
        "constructed": record.constructed,
        "tiles": list(_tiles(result)),
        "projection": _projection_chart(result.projections),
        "campaign": _campaign(result),
        "panels": [*_totals(result), *filter(None, map(_shape_panel, result.shapes))],
        "shapes": Table(
            cells.SHAPE_HEADINGS, [cells.shape_row(each.shape) for each in result.shapes]
        ),
        "kernels": _kernels(result),
        "remarks": list(_remarks(result)),
    }


def _tiles(result: BenchResult) -> Iterator[Tile]:
    if result.recommended:
        yield Tile("Recommended", title(result.recommended), "by speed alone")
    for figure in result.model:
        if result.winners.get(figure.mode) == figure.recipe and BF16 in figure.speedup:
            speedup = f"{figure.speedup[BF16]:.2f}x BF16"
            yield Tile(f"Fastest {_MODE_TITLES[figure.mode]}", speedup, title(figure.recipe))
    for each in result.projections:
        if each.recipe == result.recommended != BF16:
            step = f"{duration(each.step_us.expected)} in {title(each.recipe)}"
            yield Tile("Whole step, estimated", f"~{each.speedup:.2f}x", step)


def _totals(result: BenchResult) -> Iterator[Panel]:
    workload = result.record.workload
    if not result.model or (len(result.shapes) == 1 and not workload.job):
        return
    whole = "A step's linear layers" if workload.job else "All shapes"
    whole = f"All {count(workload.layers, 'layer')}" if workload.layers else whole
    lead = "GEMM time under each recipe, and the speedup over BF16."
    yield Panel(whole, lead, _chart(result.model), _table(result.model))
    if result.layer and (workload.layers or 0) > 1:
        yield Panel("One layer", "", None, _table(result.layer))


def _shape_panel(result: ShapeResult) -> Panel | None:
    remarks = list(_shape_remarks(result))
    if not (result.figures or remarks):
        return None
    shape = result.shape
    sizes = f"{shape.tokens:,} tokens, {shape.inputs:,} inputs, {shape.outputs:,} outputs"
    sizes += f", {count(shape.experts, 'expert')}" if shape.experts > 1 else ""
    return Panel(shape.name, sizes, _chart(result.figures), _table(result.figures), remarks)


def _shape_remarks(result: ShapeResult) -> Iterator[tuple[str, str]]:
    if result.recommended:
        yield "use", f"{title(result.recommended)}: {result.reason}"
    if result.flag:
        yield "flag", result.flag
    yield from (("not timed", problem) for problem in result.problems)
    yield from cells.caution_rows(result)


def _chart(figures: list[Figure]) -> BarChart | None:
    """Bars of the mode that training pays for, and a tick where the kernels alone would end."""
    shown = in_mode(figures, AUTOCAST) or figures
    alone = {figure.recipe: figure for figure in figures if figure not in shown}
    legend = {name: name.title() for name in PASSES}
    bars = []
    for figure in shown:
        tick = None
        if kernels := alone.get(figure.recipe):
            tick = timed("tick", _KERNELS_ALONE, kernels.total_us)
            legend[tick.colour] = _KERNELS_ALONE
        lane = [timed(name, name.title(), time) for name, time in figure.pass_us.items()]
        detail = f"{duration(figure.total_us)} {_MODE_TITLES[figure.mode]}"
        detail += f"; in BF16: {some(figure.in_bf16)}" if figure.in_bf16 else ""
        bars.append(
            Bar(
                cells.recipe_label(figure),
                [lane],
                cells.times(figure.speedup.get(BF16)),
                detail,
                tick,
            )
        )
    return BarChart(bars, legend) if bars else None


def _table(figures: list[Figure]) -> Table | None:
    rows: list[Sequence[str]] = []
    for mode in MODES:
        if own := in_mode(figures, mode):
            rows += [(_MODE_TITLES[mode],), *map(_figure_row, own)]
    return Table(_FIGURE_HEADINGS, rows) if rows else None


def _figure_row(figure: Figure) -> Sequence[str]:
    return (
        cells.recipe_label(figure),
        *(cells.milliseconds(figure.pass_us[name]) for name in PASSES),
        cells.milliseconds(figure.total_us),
        f"\N{PLUS-MINUS SIGN}{figure.spread:.1%}",
        f"{figure.tflops:.0f}",
        "" if figure.peak_share is None else f"{figure.peak_share:.0%}",
        cells.times(figure.speedup.get(BF16)),
        cells.times(figure.over_best_fp8),
        cells.milliseconds(figure.quantize_us),
        cells.times(figure.dgrad_to_fprop),
    )


def _projection_chart(projections: list[Projection]) -> BarChart | None:
    bars = []
    for each in projections:
        step, limit = each.step_us, f"limited by the {each.limited_by.replace('gpu', 'GPU')}"
        if each.recipe == BF16:
            lane = [timed("base", "measured", step.expected)]
            bars.append(Bar(title(BF16), [lane], cells.times(each.speedup), f"measured; {limit}"))
            continue
        reach = f"{duration(step.low)} to {duration(step.high)}"
        lane = [
            Segment("candidate", step.low, reach, f"~{duration(step.expected)}"),
            Segment("range", step.high - step.low, reach),
        ]
        tick = timed("tick estimated", "estimated", step.expected)
        speedup = f"~{cells.times(each.speedup)}"
        bars.append(Bar(title(each.recipe), [lane], speedup, f"{reach}; {limit}", tick))
    legend = {"base": "measured", "tick estimated": "estimated (~)", "range": "its range"}
    return BarChart(bars, legend) if bars else None


def _campaign(result: BenchResult) -> Table | None:
    if (size := cells.campaign_size(result)) is None:
        return None
    rows = list(map(cells.campaign_row, result.projections))
    return Table((f"{size}, estimated", *cells.CAMPAIGN_HEADINGS)[: len(rows[0])], rows)


def _kernels(result: BenchResult) -> Table | None:
    rows = [
        (
            f"{match.shape}, {match.pass_.title()}, {title(match.recipe)}: "
            + ("cuBLAS's own kernel" if match.same_kernel else short_kernel(match.kernel)),
            duration(match.job_us),
            duration(match.cublas_us),
            f"{match.share_of_cublas:.0%}",
        )
        for match in result.kernels
    ]
    return Table(("", "In the job", "cuBLAS", "Speed"), rows) if rows else None


def _remarks(result: BenchResult) -> Iterator[tuple[str, str]]:
    record = result.record
    yield from cells.remark_rows(result)
    if record.versions:
        yield (
            "versions",
            ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        )
    if record.created:
        yield "recorded", record.created
