"""From a record to its result. Nothing here needs a GPU."""

from collections import defaultdict
from collections.abc import Iterator

from fp4audit.bench import figures
from fp4audit.bench.advice import advise
from fp4audit.bench.alignment import cautions
from fp4audit.bench.projection import obstacle, project
from fp4audit.bench.recipes import AUTOCAST, BF16, MODES, PRE_QUANTIZED, RECIPES, title
from fp4audit.bench.record import JobGemm, Record, Shape
from fp4audit.bench.results import BenchResult, Campaign, KernelMatch, ShapeResult
from fp4audit.wording import some


def analyse(record: Record, campaign: Campaign | None = None) -> BenchResult:
    workload, timings = record.workload, figures.Timings(record)
    shapes = workload.shapes
    result = BenchResult(
        record,
        [
            ShapeResult(
                s, list(cautions(s)), figures.shape_figures(s, timings), _problems(record, s)
            )
            for s in shapes
        ],
        layer=figures.total_figures(shapes, timings, per=workload.layers)
        if workload.layers
        else [],
        model=figures.total_figures(shapes, timings),
        kernels=list(_kernel_matches(record, timings)),
        projections=project(workload, timings, campaign),
        campaign=campaign,
    )
    for mode in MODES:
        if winner := figures.fastest(figures.in_mode(result.model, mode)):
            result.winners[mode] = winner.recipe
    advise(result)
    result.notes = [*workload.notes, *_notes(result, timings)]
    return result


def _problems(record: Record, shape: Shape) -> list[str]:
    """One line for each cause, however many recipes and modes share it."""
    own = [each for each in record.measurements if each.shape == shape.name]
    modes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for each in own:
        if problem := figures.problem_of(each):
            modes[problem][each.recipe].append(each.mode)
    every_mode = {each.mode for each in own}
    return [
        ", ".join(
            title(recipe) + ("" if set(failed) == every_mode else f" {failed[0]}")
            for recipe, failed in recipes.items()
        )
        + f": {problem}"
        for problem, recipes in modes.items()
    ]


def _kernel_matches(record: Record, timings: figures.Timings) -> Iterator[KernelMatch]:
    job = record.workload.job
    if job is None or job.gpu != record.gpu or not job.steady:
        return
    flops = {shape.name: shape.flops for shape in record.workload.shapes}
    for gemm in job.gemms:
        recipe = _recipe_of(gemm)
        if passes := timings.of(gemm.shape, recipe, PRE_QUANTIZED):
            cublas = passes[gemm.pass_]
            yield KernelMatch(
                gemm.shape,
                gemm.pass_,
                recipe,
                gemm.kernel,
                gemm.gemm_us,
                cublas.us * gemm.flops / flops[gemm.shape],
                same_kernel=gemm.kernel is not None and gemm.kernel == cublas.kernel,
            )


def _recipe_of(gemm: JobGemm) -> str:
    """The recipe to hold a GEMM against. Row-wise FP8 has none, and gets per-tensor scaling."""
    if gemm.precision != "fp8":
        return gemm.precision
    return gemm.scaling if gemm.scaling and gemm.scaling in RECIPES else "current"


def _notes(result: BenchResult, timings: figures.Timings) -> Iterator[str]:
    record, job = result.record, result.record.workload.job
    if not result.model:
        return
    if untimed := [
        each.shape.name
        for each in result.shapes
        if not all(timings.of(each.shape.name, BF16, mode) for mode in result.winners)
    ]:
        yield f"The totals leave out what has no BF16 time: {some(untimed)}."
    if unquantized := [name for figure in result.model for name in figure.in_bf16]:
        yield f"Where a recipe did not run, the totals count BF16: {some(unquantized)}."
    if AUTOCAST not in result.winners:
        yield "Nothing is recommended from the kernels alone, because training pays for the casts."
    if job and (reason := obstacle(record.workload, timings)):
        yield f"No step is projected: {reason}."
    if not result.projections and (starved := list(_launch_bound(record))):
        yield (
            f"Launching takes longer than running for {some(starved)}. These times leave that "
            "out, so the gain may need CUDA graphs."
        )
    if result.recommended:
        yield "The advice goes by speed alone. Convergence is not judged."


def _launch_bound(record: Record) -> Iterator[str]:
    for each in record.measurements:
        host_us = sum(timing.host_us or 0 for timing in each.passes.values())
        gpu_us = sum(timing.us for timing in each.passes.values())
        if each.mode == AUTOCAST and each.recipe != BF16 and host_us > gpu_us:
            yield each.shape
