import sys
from pathlib import Path

import click

from fp4audit.cli.options import config_option, profiler_options
from fp4audit.wording import say

_STYLES = {"ok": "green", "absent": "dim", "unproven": "bold yellow", "wrong": "bold red"}


@click.command()
@profiler_options
@config_option
@click.option(
    "--python", metavar="PROGRAM", help="The job's interpreter, if it is not the usual one."
)
def doctor(profiler: str, nsys_path: Path | None, config: Path | None, python: str | None) -> None:
    """Check this machine, and prove that each recipe's kernels are recognised on it.

    Exits 0 if they are, 1 if one is misread, and 3 if something could not be shown.
    """
    from rich.table import Table

    from fp4audit.capture.command import job_python
    from fp4audit.doctor.examine import examine, exit_code
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.policy.loading import load_settings
    from fp4audit.render.terminal import make_console, plain

    classifier = Classifier(load_settings(config).kernels)
    say("capturing one known GEMM under each recipe")
    results = examine(python or job_python(), profiler, nsys_path, classifier)
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for result in results:
        table.add_row(
            result.subject, plain(result.status, _STYLES[result.status]), plain(result.detail)
        )
    make_console(sys.stdout).print(table)
    sys.exit(exit_code(results))
