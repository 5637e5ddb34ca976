"""The command line. Commands import what they need as they run, so that `--help` is instant."""

import errno
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import click

from fp4audit import __version__
from fp4audit.cli import streams
from fp4audit.cli.bench import bench
from fp4audit.cli.check import check
from fp4audit.cli.classify import classify
from fp4audit.cli.compare import compare
from fp4audit.cli.doctor import doctor
from fp4audit.cli.init import init
from fp4audit.cli.preview import preview
from fp4audit.cli.report import report
from fp4audit.cli.rules import rules
from fp4audit.cli.watch import watch
from fp4audit.errors import INTERRUPTED, USAGE_ERROR, InputError
from fp4audit.render.escaping import printable

_LONGEST_MESSAGE = 4000  # it may quote a value of any length


class _Commands(click.Group):
    """Holds the one error handler."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        streams.forgive()
        try:
            return super().parse_args(ctx, args)
        finally:
            _require_output(ctx)  # of --help

    def invoke(self, ctx: click.Context) -> object:
        try:
            with _ending_as_by_ctrl_c():
                return super().invoke(ctx)
        except InputError as error:
            _give_up(ctx, str(error), USAGE_ERROR)
        except OSError as error:
            _give_up(ctx, _described(error), USAGE_ERROR)
        except MemoryError:
            _give_up(ctx, "the input is too large for the memory that is left", USAGE_ERROR)
        except click.UsageError as error:
            if ctx.meta.get("format") != "json":
                raise
            _give_up(ctx, error.format_message(), USAGE_ERROR)
        except KeyboardInterrupt:
            _give_up(ctx, "interrupted", INTERRUPTED)
        finally:
            _require_output(ctx)


@contextmanager
def _ending_as_by_ctrl_c() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP unwind the command, which removes its temporary files."""
    has_received = False

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal has_received
        if not has_received:  # `timeout` signals twice, and the second would cut the clean-up short
            has_received = True
            raise KeyboardInterrupt

    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, interrupt)
    try:
        yield
    finally:
        for each in fatal:
            if signal.getsignal(each) is interrupt:
                signal.signal(each, signal.SIG_DFL)


def _described(error: OSError) -> str:
    import tempfile

    if error.filename:
        return f"{error.filename}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the writers of outputs name theirs
        folder = tempfile.tempdir or "/tmp"
        return f"{error.strerror}. If the temporary folder {folder} is full, set TMPDIR to another"
    return str(error.strerror or error)


def _require_output(context: click.Context) -> None:
    if why := streams.lost_output():
        _give_up(context, f"standard output cannot be written: {why}", USAGE_ERROR)


def _give_up(context: click.Context, message: str, exit_code: int) -> NoReturn:
    from fp4audit.render.json_report import write_error

    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 4]} ... {message[-_LONGEST_MESSAGE // 4 :]}"
    click.echo(f"fp4audit: error: {printable(message)}", err=True)
    if context.meta.get("format") == "json":
        write_error(message, sys.stdout)
    context.exit(exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fp4audit")
def main() -> None:
    """Find out whether an NVFP4 or FP8 job really trains in low precision, and whether it pays.

    Exit codes: 0 pass, 1 fail, 2 wrong usage or unreadable file, 3 inconclusive.
    """


for command in (check, watch, report, init, compare, preview, bench, classify, doctor, rules):
    main.add_command(command)
