"""The options that several commands take."""

import re
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

import click

from fp4audit.capture import DEFAULT_TIMEOUT_S
from fp4audit.errors import InputError
from fp4audit.render.formats import Writers

Command = TypeVar("Command", bound=Callable[..., object])
path_option = partial(click.option, type=click.Path(path_type=Path), metavar="FILE")
path_argument = partial(click.argument, type=click.Path(path_type=Path))


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda done, option: option(done), reversed(options), command)


def _remember_format(context: click.Context, _parameter: click.Parameter, value: str) -> str:
    """Notes the format, so that the error handler answers in JSON if JSON was asked for."""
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
    also = "Also write the result here, in the format of its suffix. Repeatable."
    file_option = path_option("-o", "--output", "outputs", multiple=True, help=also)
    return together(format_option, file_option)


def require_function(step_on: str | None) -> None:
    if step_on and not re.fullmatch(r"[\w.]+:[\w.]+", step_on):
        raise InputError(f"--step-on {step_on}: write MODULE:FUNCTION, such as __main__:train_step")


step_on_option = click.option(
    "--step-on",
    metavar="MODULE:FUNCTION",
    help="End a step whenever this returns, such as __main__:train_step.",
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_TIMEOUT_S,
    show_default=True,
    metavar="SECONDS",
    help="Stop a job that has not finished its steps by then.",
)
keep_writes_option = click.option(
    "--keep-writes",
    is_flag=True,
    help="Let the job's changes to files last, and its savers and trackers run.",
)
profiler_options = together(
    click.option(
        "--profiler",
        type=click.Choice(["auto", "nsys", "torch"]),
        default="auto",
        show_default=True,
        help="auto is nsys if it is found, else torch.profiler.",
    ),
    path_option("--nsys", "nsys_path", metavar="PATH", help="The nsys program."),
    click.option(
        "--nsys-option",
        "nsys_options",
        multiple=True,
        metavar="--NAME=VALUE",
        help="An option for `nsys profile`, such as --trace=cuda,nvtx. Repeatable.",
    ),
)
expect_option = click.option(
    "--expect",
    type=click.Choice(["nvfp4", "mxfp8", "fp8", "bf16"], case_sensitive=False),
    help="The precision that every linear layer must run in. Default: what the job asks for.",
)
preset_option = click.option(
    "--preset", metavar="NAME", help="Settings to start from: default, strict or nvfp4-pretraining."
)
config_option = path_option(
    "--config",
    help="The settings' file. Default: the nearest fp4audit.toml, or pyproject.toml's table.",
)
ranks_option = click.option(
    "--ranks", metavar="LIST", help="Only these were meant to be recorded: 0,8-15."
)
allowance_option = click.option(
    "--allow-high-precision",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="The share of GEMM work of no known layer that may run above the request.",
)
