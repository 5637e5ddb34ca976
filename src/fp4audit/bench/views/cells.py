"""The cells and rows of a benchmark that the terminal and the page both show."""

from collections.abc import Collection, Iterator, Sequence

from fp4audit.bench.recipes import PASSES, title
from fp4audit.bench.record import Shape
from fp4audit.bench.results import BenchResult, Figure, Projection, ShapeResult
from fp4audit.figures.pace import Range
from fp4audit.wording import count

SHAPE_HEADINGS = ("M x K x N", *map(str.title, PASSES), "Calls")
CAMPAIGN_HEADINGS = ("Hours", "GPU hours", "Cost")


def shape_row(shape: Shape) -> Sequence[str]:
    sizes = (mkn(shape, pass_) if shape.calls[pass_] else "" for pass_ in PASSES)
    return (shape_name(shape), *sizes, f"{max(shape.calls.values()):g}")


def campaign_row(projection: Projection) -> Sequence[str]:
    totals = filter(None, (projection.hours, projection.gpu_hours, projection.cost))
    return (title(projection.recipe), *map(span, totals))


def campaign_size(result: BenchResult) -> str | None:
    campaign, job = result.campaign, result.record.workload.job
    if not (campaign and job and result.projections):
        return None
    return f"{count(campaign.total_steps, 'step')} on {count(campaign.gpus or job.gpus, 'GPU')}"


def caution_rows(result: ShapeResult, left_out: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    for caution in result.cautions:
        if recipes := ", ".join(title(name) for name in caution.recipes if name not in left_out):
            yield "raises" if caution.raises else "slow", f"{recipes}: {caution.message}"


def remark_rows(result: BenchResult) -> Iterator[tuple[str, str]]:
    for recipe, reason in result.record.left_out.items():
        yield "left out", f"{title(recipe)}: {reason}"
    yield from (("note", note) for note in result.notes)


def recipe_label(figure: Figure) -> str:
    return title(figure.recipe) + ("" if figure.confirmed else "?")


def shape_name(shape: Shape) -> str:
    return shape.name + (f" ({count(shape.experts, 'expert')})" if shape.experts > 1 else "")


def mkn(shape: Shape, pass_: str) -> str:
    return "x".join(map(str, shape.mkn(pass_)))


def milliseconds(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    value = microseconds / 1000
    return f"{value:.{3 if value < 10 else 2 if value < 100 else 1}f}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def span(values: Range, scale: float = 1) -> str:
    digits = 0 if values.high * scale >= 1000 else 1 if values.high * scale >= 10 else 2
    low, high = (f"{value * scale:,.{digits}f}" for value in (values.low, values.high))
    return low if low == high else f"{low} - {high}"
