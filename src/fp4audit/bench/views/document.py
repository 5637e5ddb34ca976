"""Describes a benchmark: each shape, the totals, the job's step, and the advice."""

from collections.abc import Collection, Iterator

from fp4audit.bench.figures import in_mode
from fp4audit.bench.recipes import BF16, MODES, PASSES, bits_of, title
from fp4audit.bench.record import Shape
from fp4audit.bench.results import BenchResult, Figure, KernelMatch, Projection, ShapeResult
from fp4audit.figures.pace import Range
from fp4audit.render.document import (
    Bar,
    Document,
    Fact,
    PageOnly,
    Section,
    Segment,
    Table,
    TableRow,
    single_bar,
)
from fp4audit.render.summary import constructed_notice
from fp4audit.wording import count, duration, ratio, short_kernel, some

_RATES = ("+/-", "TFLOP/s", "Peak", "/BF16", "/FP8", "Casts", "D/F")
_LEGEND = (
    "+/- is half the range of the rounds; /BF16 and /FP8 are the speedups over BF16 and the best "
    "8-bit recipe; Casts is autocast less pre-quantized; D/F is Dgrad over Fprop"
)


def describe(result: BenchResult) -> Document:
    record = result.record
    sizes = _sizes([each.shape for each in result.shapes])
    return Document(
        "fp4audit bench",
        list(filter(None, (record.workload.origin, record.gpu))),
        "advice" if result.advice else None,
        result.advice or ("No recipe is advised." if record.measurements else "Nothing was timed."),
        [
            *([] if record.measurements else [sizes]),
            *(_shape(each, record.left_out) for each in result.shapes),
            *(_totals(result) if result.model else []),
            _kernels(result.kernels),
            *(_projections(result) if result.projections else []),
            Section("Notes", facts=list(_notes(result)), has_heading=False),
            lambda: [sizes, _origin(result)] if record.measurements else [],
        ],
        tiles=list(_tiles(result)),
        constructed=constructed_notice(record.constructed),
    )


def _tiles(result: BenchResult) -> Iterator[Fact]:
    if result.recommended:
        yield Fact("recommended", "by speed alone", figure=title(result.recommended))
    for figure in result.model:
        if result.winners.get(figure.mode) == figure.recipe:
            speedup = f"{ratio(figure.speedup[BF16])} BF16"
            yield Fact(f"fastest, {figure.mode}", title(figure.recipe), figure=speedup)
    for each in result.projections:
        if each.recipe == result.recommended != BF16:
            step = f"{duration(each.step_us.expected)} in {title(each.recipe)}"
            yield Fact("whole step, estimated", step, figure=f"~{ratio(each.speedup)}")


def _sizes(shapes: list[Shape]) -> Section:
    rows = []
    for shape in shapes:
        sizes = (_mkn(shape, pass_) if shape.calls[pass_] else "" for pass_ in PASSES)
        rows.append(TableRow(_name(shape), (*sizes, f"{max(shape.calls.values()):g}")))
    return Section("The GEMMs", table=Table(("M x K x N", *map(str.title, PASSES), "Calls"), rows))


def _shape(result: ShapeResult, left_out: Collection[str]) -> Section:
    facts = [Fact("not timed", problem) for problem in result.problems]
    for caution in result.cautions:
        recipes = ", ".join(title(name) for name in caution.recipes if name not in left_out)
        # Where a shape was tried, its problems tell of the recipes that raise.
        if recipes and not (caution.raises and result.problems):
            facts.append(
                Fact("raises" if caution.raises else "slow", f"{recipes}: {caution.message}")
            )
    facts.append(Fact("flag", result.flag))
    if result.recommended:
        facts.append(Fact("use", f"{title(result.recommended)} ({result.reason})"))
    name, size = _name(result.shape), _mkn(result.shape, "fprop")
    return Section(name, "" if size in name else size, _figures(result.figures), facts)


def _figures(figures: list[Figure]) -> Table:
    rows = []
    for mode in MODES:
        if own := in_mode(figures, mode):
            rows += [TableRow(mode), *map(_figure_row, own)]
    return Table(("ms", *map(str.title, PASSES), "Total", *_RATES), rows)


def _figure_row(figure: Figure) -> TableRow:
    lane = [Segment(name, figure.pass_us[name], name.title()) for name in PASSES]
    cells = (
        *(_milliseconds(segment.value) for segment in lane),
        _milliseconds(figure.total_us),
        f"{figure.spread:.1%}",
        f"{figure.tflops:.0f}",
        "" if figure.peak_share is None else f"{figure.peak_share:.0%}",
        ratio(figure.speedup.get(BF16)),
        ratio(figure.over_best_fp8),
        "" if figure.quantize_us is None else f"{figure.quantize_us / figure.total_us:.0%}",
        "" if figure.dgrad_to_fprop is None else f"{figure.dgrad_to_fprop:.2f}",
    )
    label = title(figure.recipe) if figure.confirmed else f"{title(figure.recipe)}?"
    return TableRow(label, cells, Bar([lane]), is_inner=True)


def _totals(result: BenchResult) -> Iterator[Section | PageOnly]:
    workload = result.record.workload
    whole = "A step's linear layers" if workload.job else "All shapes"
    if workload.layers:
        whole = count(workload.layers, "layer")
    if result.layer:
        yield Section("One layer", table=_figures(result.layer))
        yield lambda: [Section(whole, table=_figures(result.model), is_folded=True)]
    elif len(result.shapes) > 1 or workload.job:
        yield Section(whole, table=_figures(result.model))
    yield _speedups(result, whole)


def _speedups(result: BenchResult, whole: str) -> Section:
    rows = []
    for mode, winner in result.winners.items():
        rows.append(TableRow(mode))
        for figure in in_mode(result.model, mode):
            speedups = ratio(figure.fprop_speedup.get(BF16)), ratio(figure.speedup[BF16])
            cells = (
                _milliseconds(figure.total_us),
                *speedups,
                "fastest" if figure.recipe == winner else "",
            )
            bar = single_bar("base" if figure.recipe == BF16 else "candidate", figure.speedup[BF16])
            rows.append(TableRow(title(figure.recipe), cells, bar, is_inner=True))
    kept = (f"{title(f.recipe)}: {some(f.in_bf16)}" for f in result.model if f.in_bf16)
    facts = [
        *(Fact("in BF16", text) for text in dict.fromkeys(kept)),
        *_four_against_eight_bits(result),
    ]
    table = Table(("", "ms", "Fprop", "All", ""), rows)
    return Section("Speedup over BF16", f"{whole}.", table, facts, is_summary=True)


def _four_against_eight_bits(result: BenchResult) -> Iterator[Fact]:
    """Words the step from MXFP8 to NVFP4, which is the one that a Blackwell user weighs."""
    for figure in result.model:
        if bits_of(figure.recipe) == 4 and "mxfp8" in figure.fprop_speedup:
            by_shape = ", ".join(
                f"{shape.shape.name} {ratio(own.fprop_speedup['mxfp8'])}"
                for shape in result.shapes
                for own in in_mode(shape.figures, figure.mode)
                if own.recipe == figure.recipe and "mxfp8" in own.fprop_speedup
            )
            yield Fact(
                title(figure.recipe),
                f"over MXFP8, {figure.mode}: {ratio(figure.speedup['mxfp8'])} in all, "
                f"{ratio(figure.fprop_speedup['mxfp8'])} in Fprop ({by_shape})",
            )


def _kernels(matches: list[KernelMatch]) -> Section:
    rows = []
    for shape in dict.fromkeys(match.shape for match in matches):
        rows.append(TableRow(shape))
        for match in (match for match in matches if match.shape == shape):
            times = map(_milliseconds, (match.job_us, match.cublas_us))
            kernel = "the same as cuBLAS's" if match.same_kernel else short_kernel(match.kernel)
            cells = (*times, f"{match.share_of_cublas:.0%}", kernel)
            rows.append(
                TableRow(f"{match.pass_.title()} {title(match.recipe)}", cells, is_inner=True)
            )
    table = Table(("ms", "Job", "cuBLAS", "Speed", "Kernel"), rows, left=(3,))
    return Section("The job's kernels", "Speed is a share of cuBLAS's on the same shape.", table)


def _projections(result: BenchResult) -> Iterator[Section]:
    rows = list(map(_projection_row, result.projections))
    table = Table(("", "ms", "Range", "/BF16", "Limited by"), rows)
    yield Section("The whole step", "BF16 is measured, the rest estimated.", table, is_summary=True)
    if (campaign := result.campaign) and (job := result.record.workload.job):
        table = Table(("", "Hours", "GPU hours", "Cost"), list(map(_cost_row, result.projections)))
        size = f"{count(campaign.total_steps, 'step')} on {count(campaign.gpus or job.gpus, 'GPU')}"
        lead = f"{size}, estimated with each GPU as in the audit."
        yield Section("The campaign", lead, table, is_summary=True)


def _cost_row(projection: Projection) -> TableRow:
    totals = projection.hours, projection.gpu_hours, projection.cost
    return TableRow(title(projection.recipe), [_span(each) if each else "" for each in totals])


def _projection_row(projection: Projection) -> TableRow:
    step = projection.step_us
    span, bar = "", single_bar("base", step.expected, "measured")
    if projection.recipe != BF16:
        lane = [Segment("candidate", step.low), Segment("range", step.high - step.low, "range")]
        span, bar = (
            _span(step, 1e-3),
            Bar([lane], tick=Segment("tick estimated", step.expected, "estimated")),
        )
    limit = projection.limited_by.replace("gpu", "GPU")
    cells = (_milliseconds(step.expected), span, ratio(projection.speedup), limit)
    return TableRow(title(projection.recipe), cells, bar)


def _notes(result: BenchResult) -> Iterator[Fact]:
    if figures := [figure for shape in result.shapes for figure in shape.figures]:
        yield Fact("legend", _LEGEND)
        if all(figure.confirmed for figure in figures):
            yield Fact("kernels", "Each measurement's kernel ran in the precision of its label.")
        else:
            yield Fact("kernels", "? marks a precision that no kernel's name confirms.")
    for recipe, reason in result.record.left_out.items():
        yield Fact("left out", f"{title(recipe)}: {reason}")
    yield from (Fact("note", note) for note in result.notes)


def _origin(result: BenchResult) -> Section:
    versions = ", ".join(f"{name} {number}" for name, number in result.record.versions.items())
    facts = [Fact("recorded", result.record.created), Fact("versions", versions)]
    return Section("Versions", facts=facts, is_folded=True)


def _name(shape: Shape) -> str:
    return f"{shape.name} ({count(shape.experts, 'expert')})" if shape.experts > 1 else shape.name


def _mkn(shape: Shape, pass_: str) -> str:
    return "x".join(map(str, shape.mkn(pass_)))


def _milliseconds(microseconds: float) -> str:
    value = microseconds / 1000
    return f"{value:.{3 if value < 10 else 2 if value < 100 else 1}f}"


def _span(values: Range, scale: float = 1) -> str:
    digits = 0 if values.high * scale >= 1000 else 1 if values.high * scale >= 10 else 2
    low, high = (f"{value * scale:,.{digits}f}" for value in (values.low, values.high))
    return low if low == high else f"{low} - {high}"
