"""A benchmark for the terminal: each shape, the totals, the job's step, and the advice last."""

from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.console import Console

from fp4audit.bench.figures import in_mode
from fp4audit.bench.recipes import BF16, MODES, PASSES, bits_of, title
from fp4audit.bench.results import BenchResult, Figure, ShapeResult
from fp4audit.bench.views import cells
from fp4audit.render.columns import bar, print_heading, print_table
from fp4audit.render.summary import constructed_notice
from fp4audit.render.terminal import make_console, plain, print_rows
from fp4audit.wording import count, short_kernel

_COLUMNS = (
    *("ms", "Fprop", "Dgrad", "Wgrad", "Total", "+/-", "TFLOP/s", "Peak"),
    *("/BF16", "/FP8", "Casts", "D/F"),
)
_LEGEND = (
    "+/- is half the range of the rounds; /BF16 and /FP8 are the speedups over BF16 and the best "
    "8-bit recipe; Casts is autocast less pre-quantized; D/F is Dgrad over Fprop"
)


def write(result: BenchResult, out: TextIO) -> None:
    console, record = make_console(out), result.record
    parts = filter(
        None, (record.workload.origin, record.gpu, constructed_notice(record.constructed))
    )
    console.print(plain("fp4audit bench: " + " | ".join(parts), "dim"), end="\n\n")
    if record.measurements:
        for shape in result.shapes:
            _print_shape(console, shape, set(record.left_out))
        _print_totals(console, result)
        _print_kernels(console, result)
        _print_projections(console, result)
    else:
        _print_shapes_only(console, result.shapes)
    print_rows(console, list(_closing_rows(result)), indent=0)
    if result.advice:
        console.print()
        console.print(plain("ADVICE", "bold green") + plain(f": {result.advice}"))


def _print_shapes_only(console: Console, results: list[ShapeResult]) -> None:
    print_table(
        console, cells.SHAPE_HEADINGS, [cells.shape_row(result.shape) for result in results]
    )
    for result in results:
        if result.cautions:
            console.print()
            print_heading(console, result.shape.name)
            print_rows(console, list(cells.caution_rows(result)))
    console.print()


def _print_shape(console: Console, result: ShapeResult, left_out: set[str]) -> None:
    name, size = cells.shape_name(result.shape), cells.mkn(result.shape, "fprop")
    print_heading(console, name, "" if size in name else size)
    _print_figures(console, result.figures)
    use = f"{title(result.recommended)} ({result.reason})" if result.recommended else None
    rows = [
        *(("not timed", problem) for problem in result.problems),
        *(row for row in cells.caution_rows(result, left_out) if row[0] == "slow"),
        ("flag", result.flag),
        ("use", use),
    ]
    print_rows(console, rows)
    console.print()


def _print_figures(console: Console, figures: list[Figure]) -> None:
    rows: list[Sequence[str]] = []
    for mode in MODES:
        if own := in_mode(figures, mode):
            rows += [(mode,), *map(_figure_row, own)]
    if rows:
        print_table(console, _COLUMNS, rows)


def _figure_row(figure: Figure) -> list[str]:
    casts = None if figure.quantize_us is None else figure.quantize_us / figure.total_us
    return [
        f" {cells.recipe_label(figure)}",
        *(
            cells.milliseconds(us)
            for us in (*map(figure.pass_us.__getitem__, PASSES), figure.total_us)
        ),
        f"{figure.spread:.1%}",
        f"{figure.tflops:.0f}",
        _optional("{:.0%}", figure.peak_share),
        cells.times(figure.speedup.get(BF16)),
        cells.times(figure.over_best_fp8),
        _optional("{:.0%}", casts),
        _optional("{:.2f}", figure.dgrad_to_fprop),
    ]


def _print_totals(console: Console, result: BenchResult) -> None:
    workload = result.record.workload
    if not result.model:
        return
    whole = "a step's linear layers" if workload.job else "all shapes"
    if workload.layers:
        whole = count(workload.layers, "layer")
    if len(result.shapes) > 1 or workload.job:
        print_heading(console, "one layer" if result.layer else whole)
        _print_figures(console, result.layer or result.model)
        console.print()
    print_heading(console, whole, "speedup over BF16")
    most = max(figure.speedup[BF16] for figure in result.model)
    rows: list[Sequence[str]] = []
    for mode, winner in result.winners.items():
        rows.append((mode,))
        rows += [
            (
                f" {title(figure.recipe)}",
                cells.milliseconds(figure.total_us),
                cells.times(figure.fprop_speedup.get(BF16)),
                f"{figure.speedup[BF16]:.2f}x",
                bar(console, figure.speedup[BF16] / most) + " fastest" * (figure.recipe == winner),
            )
            for figure in in_mode(result.model, mode)
        ]
    print_table(console, ("", "ms", "Fprop", "All", ""), rows, left=(0, 4))
    print_rows(console, list(_four_against_eight_bits(result)))
    console.print()


def _four_against_eight_bits(result: BenchResult) -> Iterator[tuple[str, str]]:
    """The step from MXFP8 to NVFP4 is the one that a Blackwell user weighs."""
    for figure in result.model:
        if bits_of(figure.recipe) == 4 and "mxfp8" in figure.fprop_speedup:
            by_shape = ", ".join(
                f"{shape.shape.name} {own.fprop_speedup['mxfp8']:.2f}x"
                for shape in result.shapes
                for own in in_mode(shape.figures, figure.mode)
                if own.recipe == figure.recipe and "mxfp8" in own.fprop_speedup
            )
            yield (
                title(figure.recipe),
                f"over MXFP8, {figure.mode}: {figure.speedup['mxfp8']:.2f}x in all, "
                f"{figure.fprop_speedup['mxfp8']:.2f}x in Fprop ({by_shape})",
            )


def _print_kernels(console: Console, result: BenchResult) -> None:
    if not result.kernels:
        return
    print_heading(console, "the job's kernels", "speed as a share of cuBLAS's on the same shape")
    rows: list[Sequence[str]] = []
    for shape in dict.fromkeys(match.shape for match in result.kernels):
        rows.append((shape,))
        rows += [
            (
                f" {match.pass_.title()} {title(match.recipe)}",
                cells.milliseconds(match.job_us),
                cells.milliseconds(match.cublas_us),
                f"{match.share_of_cublas:.0%}",
                "the same as cuBLAS's" if match.same_kernel else short_kernel(match.kernel),
            )
            for match in result.kernels
            if match.shape == shape
        ]
    print_table(console, ("ms", "Job", "cuBLAS", "Speed", "Kernel"), rows, left=(0, 4))
    console.print()


def _print_projections(console: Console, result: BenchResult) -> None:
    if not result.projections:
        return
    print_heading(console, "the whole step", "BF16 is measured, the rest estimated")
    rows = [
        (
            title(each.recipe),
            cells.milliseconds(each.step_us.expected),
            "" if each.recipe == BF16 else cells.span(each.step_us, 1e-3),
            f"{each.speedup:.2f}x",
            each.limited_by.replace("gpu", "GPU"),
        )
        for each in result.projections
    ]
    print_table(console, ("", "ms", "Range", "/BF16", "Limited by"), rows)
    console.print()
    if size := cells.campaign_size(result):
        print_heading(console, "the campaign", f"{size}, each GPU as in the audit")
        totals = list(map(cells.campaign_row, result.projections))
        print_table(console, ("", *cells.CAMPAIGN_HEADINGS)[: len(totals[0])], totals)
        console.print()


def _closing_rows(result: BenchResult) -> Iterator[tuple[str, str]]:
    figures = [figure for shape in result.shapes for figure in shape.figures]
    if figures:
        yield "legend", _LEGEND
        if all(figure.confirmed for figure in figures):
            yield "kernels", "Each measurement's kernel ran in the precision of its label."
        else:
            yield "kernels", "? marks a precision that no kernel's name confirms."
    yield from cells.remark_rows(result)


def _optional(pattern: str, value: float | None) -> str:
    return "" if value is None else pattern.format(value)
