import math
import os
import re
import sys
import time
from collections.abc import Callable
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fp4audit import limits
from fp4audit.bench.recipes import BF16, MODES, PRE_QUANTIZED, RECIPES
from fp4audit.capture.destinations import BENCH_RESULTS, files_read, has_timings, require_writable
from fp4audit.cli.options import (
    Command,
    config_option,
    output_options,
    path_option,
    preset_option,
    together,
)
from fp4audit.cli.output import RUNS_FOLDER, Outputs, claim, with_settings
from fp4audit.errors import InputError
from fp4audit.render import formats
from fp4audit.wording import say

if TYPE_CHECKING:
    from fp4audit.bench.record import Record, Workload
    from fp4audit.bench.results import Campaign

_VIEWS = formats.views_of("bench")
_NOTHING_TIMED = 3
_SIZES = {
    "hidden-size": "The model's width.",
    "intermediate-size": "The MLP's width, not counting a gate.",
    "num-attention-heads": "Query heads.",
    "num-key-value-heads": "For grouped-query attention. Default: as many as query heads.",
    "head-dim": "Default: the hidden size over the heads.",
    "num-hidden-layers": "Default: 1.",
    "micro-batch-size": "Default: 1.",
    "sequence-length": "On one GPU. Default: 4096.",
    "num-experts": "Routed experts in a layer.",
    "experts-per-token": "Default: 1.",
    "expert-intermediate-size": "Default: the intermediate size.",
    "tensor-parallel-size": "Time one GPU's shard of each layer.",
    "expert-parallel-size": "Time one GPU's share of the experts.",
}


def _count_option(
    name: str, help_text: str, most: int = limits.BENCH_SIZE, **more: Any
) -> Callable[[Command], Command]:
    def count(value: str | int) -> int:
        if not (re.fullmatch(r"[1-9][0-9]{0,19}", str(value)) and int(value) <= most):
            raise click.BadParameter(f"{value!r:.40} is not a whole number from 1 to {most}")
        return int(value)

    return click.option(f"--{name}", type=count, metavar="N", help=help_text, **more)


# It also takes --hidden_size and the like, as NVIDIA's script spells them.
@click.command(context_settings={"token_normalize_func": lambda name: name.replace("_", "-")})
@click.argument("source", required=False, type=click.Path(path_type=Path))
@together(*starmap(_count_option, _SIZES.items()))
@click.option("--gated-mlp/--no-gated-mlp", default=None, help="Gate and up are one GEMM.")
@click.option(
    "--shapes",
    multiple=True,
    metavar="MxKxN[/EXPERTS],...",
    help="Linear layers of M tokens, K inputs and N outputs.",
)
@click.option("--shapes-only", is_flag=True, help="List the GEMMs and time nothing. Needs no GPU.")
@click.option(
    "--recipe",
    "recipes",
    type=click.Choice([name for name in RECIPES if name != BF16], case_sensitive=False),
    multiple=True,
    help="Time only this against BF16. Repeatable. Default: all that the GPU runs.",
)
@click.option(
    "--pre-quantize", is_flag=True, help="Time the GEMM kernels alone. Default: both modes."
)
@_count_option(
    "rounds", "Turns that each recipe gets.", limits.BENCH_ROUNDS, default=4, show_default=True
)
@_count_option("total-steps", "Project a campaign of this many of the audited steps.")
@_count_option("gpus", "The campaign's GPUs. Default: as many as the audited job had.")
@click.option("--gpu-hour-price", type=float, metavar="PRICE", help="In any currency.")
@config_option
@preset_option
@output_options(_VIEWS)
@path_option("--save", help=f"Where to save the samples. Default: in {RUNS_FOLDER}/.")
def bench(
    source: Path | None,
    shapes: tuple[str, ...],
    shapes_only: bool,
    recipes: tuple[str, ...],
    pre_quantize: bool,
    rounds: int,
    total_steps: int | None,
    gpus: int | None,
    gpu_hour_price: float | None,
    config: Path | None,
    preset: str | None,
    format_name: str,
    outputs: tuple[Path, ...],
    save: Path | None,
    **sizes: int | None,
) -> None:
    """Time a model's GEMMs under each recipe, and say which precision pays.

    SOURCE is a Hugging Face config.json, an audit made by `check`, or results saved earlier, which
    are shown again without a GPU. Sizes given as options override those of a config.json.
    """
    from fp4audit.bench import store
    from fp4audit.bench.analysis import analyse
    from fp4audit.bench.record import Record
    from fp4audit.bench.sources import read_source
    from fp4audit.policy.loading import load_settings

    reports = Outputs(_VIEWS, format_name, outputs)
    files = reports.kinds(json=BENCH_RESULTS) + ([(save, BENCH_RESULTS)] if save else [])
    claim(files, with_settings(files_read([source] if source else []), config))
    if config and config.suffix == ".json":
        raise InputError(f"--config takes fp4audit's settings; write `fp4audit bench {config}`")
    flags = {name: value for name, value in sizes.items() if value is not None}
    found = read_source(source, shapes, flags, load_settings(config, preset=preset))
    workload = found.workload if isinstance(found, Record) else found
    campaign = _campaign(workload, total_steps, gpus, gpu_hour_price)
    chosen = [name for name in RECIPES if name in (BF16, *(recipes or RECIPES))]
    modes = [PRE_QUANTIZED] if pre_quantize else list(MODES)
    is_saved = False
    if shapes_only:
        record = Record(workload)
    elif isinstance(found, Record):
        record = found.narrowed(chosen, modes)
    else:
        record, is_saved = _measure(workload, chosen, modes, rounds, save), True
    if not _has_timings(record) and (timed := [path for path, _ in files if has_timings(path)]):
        raise InputError(
            f"{timed[0]}: nothing was timed, and this would overwrite results that were; choose "
            "another name"
        )
    if save and not is_saved:
        store.save(record, save)
    result = analyse(record, campaign)
    reports.show(result)
    if record.gpu and not any(shape.figures for shape in result.shapes):
        sys.exit(_NOTHING_TIMED)


def _has_timings(record: "Record") -> bool:
    return any(each.passes for each in record.measurements)


def _campaign(
    workload: "Workload", total_steps: int | None, gpus: int | None, price: float | None
) -> "Campaign | None":
    from fp4audit.bench.results import Campaign

    if price is not None and not 0 <= price < math.inf:
        raise InputError(f"--gpu-hour-price {price:g}: give a price of 0 or more")
    if total_steps is None:
        if gpus or price is not None:
            raise InputError("--gpus and --gpu-hour-price need --total-steps")
        return None
    if workload.job is None:
        raise InputError(
            "--total-steps needs the audit of a BF16 run, since GEMMs alone do not give a step's "
            "time: run `fp4audit check --save FILE` on the job, then `fp4audit bench FILE`"
        )
    return Campaign(total_steps, gpus, price)


def _measure(
    workload: "Workload", recipes: list[str], modes: list[str], rounds: int, save: Path | None
) -> "Record":
    from fp4audit.bench import store

    hint = "--shapes-only and saved results need none"
    try:
        import torch

        if not torch.cuda.is_available():
            raise InputError(f"torch finds no CUDA GPU to time on; {hint}")
        from fp4audit.bench.measure import measure
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"timing needs torch and Transformer Engine ({error}); {hint}") from error
    # A run that is cut short keeps what it has, but not in place of earlier results.
    dated = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}{store.SUFFIX}"
    path = save or RUNS_FOLDER / dated
    if save and save.exists():
        path = save.with_name(dated) if save.is_file() else RUNS_FOLDER / dated
    require_writable(path)
    say(f"saving the results as {path}")
    for record in measure(workload, recipes, modes, rounds):
        store.save(record, path)
    if save and path != save and _has_timings(record):
        store.save(record, save)
        path.unlink()
        say(f"moved the results to {save}")
    return record
