import math
import sys
from pathlib import Path

import click

from fp4audit.capture.destinations import files_read
from fp4audit.cli.options import config_option, output_options, preset_option
from fp4audit.cli.output import Outputs, claim, with_settings
from fp4audit.errors import InputError
from fp4audit.render import formats

_VIEWS = formats.views_of("compare")


@click.command()
@click.argument("base", type=click.Path(path_type=Path))
@click.argument("candidate", type=click.Path(path_type=Path))
@click.option(
    "--max-slowdown",
    type=float,
    metavar="PERCENT",
    help="Fail if the candidate's step is longer by more than this. Below 0 it asks for a gain.",
)
@config_option
@preset_option
@output_options(_VIEWS)
def compare(
    base: Path,
    candidate: Path,
    max_slowdown: float | None,
    config: Path | None,
    preset: str | None,
    format_name: str,
    outputs: tuple[Path, ...],
) -> None:
    """Set two audits side by side: the speedup, changed layers, memory, loss and gradients.

    BASE and CANDIDATE are audit files, or folders that hold the audits of one job's nodes.
    """
    from fp4audit.compare import comparison
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job
    from fp4audit.policy.loading import load_settings

    reports = Outputs(_VIEWS, format_name, outputs)
    inputs = with_settings(files_read([base, candidate]), config)
    reports.remove_earlier_verdicts(inputs)
    claim(reports.kinds(), inputs)
    if max_slowdown is not None and not -100 < max_slowdown < math.inf:
        raise InputError(f"--max-slowdown {max_slowdown:g}: give a percentage above -100")
    settings = load_settings(config, preset=preset)
    classifier = Classifier(settings.kernels)
    before, after = ((str(path), load_job([path], classifier)) for path in (base, candidate))
    result = comparison.compare(before, after, settings, max_slowdown)
    reports.show(result)
    sys.exit(result.exit_code)
