"""The options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from fp4audit.render.formats import Writers

Command = TypeVar("Command", bound=Callable[..., Any])


def _remember_format(context: click.Context, _parameter: click.Parameter, value: str) -> str:
    """The error handler answers in JSON if JSON was asked for."""
    context.meta["format"] = value
    return value


def output_options(writers: Writers) -> Callable[[Command], Command]:
    format_option = click.option(
        "--format",
        "format_name",
        type=click.Choice(list(writers)),
        default="text",
        is_eager=True,
        callback=_remember_format,
        help="The format of standard output.",
    )
    file_option = click.option(
        "-o",
        "--output",
        "outputs",
        type=click.Path(path_type=Path),
        multiple=True,
        metavar="FILE",
        help="Also write the result here, in the format of its suffix. Repeatable.",
    )
    return lambda command: format_option(file_option(command))


def profiler_options(command: Command) -> Command:
    profiler = click.option(
        "--profiler",
        type=click.Choice(["auto", "nsys", "torch"]),
        default="auto",
        show_default=True,
        help="auto is nsys if it is found, else torch.profiler.",
    )
    nsys = click.option(
        "--nsys", "nsys_path", type=click.Path(path_type=Path), help="The nsys program."
    )
    return profiler(nsys(command))


expect_option = click.option(
    "--expect",
    type=click.Choice(["nvfp4", "mxfp8", "fp8"], case_sensitive=False),
    help="The precision that every linear layer must run in. Default: what the job asks for.",
)
preset_option = click.option(
    "--preset",
    metavar="NAME",
    help="The settings to start from: default, strict or nvfp4-pretraining.",
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The settings' file. Default: the nearest fp4audit.toml, or pyproject.toml's table.",
)
allowance_option = click.option(
    "--allow-high-precision",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="The share of GEMM work of no known layer that may run above the request.",
)
