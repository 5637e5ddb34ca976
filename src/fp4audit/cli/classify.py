import sys
from collections.abc import Iterator
from pathlib import Path

import click

from fp4audit import limits
from fp4audit.cli.options import config_option


@click.command()
@config_option
@click.argument("names", nargs=-1, metavar="[NAME]...")
def classify(config: Path | None, names: tuple[str, ...]) -> None:
    """Print the precision of each kernel name, or not-gemm. Reads standard input if given none."""
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.policy.loading import load_settings

    classifier = Classifier(load_settings(config).kernels)
    for name in names or _lines_of_input():
        # A name that was copied from a CSV or JSON file is in quotes.
        kernel = classifier.classify(name.strip().strip('"'))
        if "unrecognised" in kernel.tags:
            click.echo("unknown")
        elif kernel.mixes_narrow_formats:
            click.echo("mixed")
        else:
            click.echo(kernel.precision if kernel.is_gemm else "not-gemm")


def _lines_of_input() -> Iterator[str]:
    while line := sys.stdin.buffer.readline(limits.KERNEL_NAME_BYTES + 1):
        if len(line) > limits.KERNEL_NAME_BYTES:
            raise limits.too_large("standard input", limits.KERNEL_NAME_BYTES, "a kernel's name")
        yield line.decode("utf-8-sig", "replace")
