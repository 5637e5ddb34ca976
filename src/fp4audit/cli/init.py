import os
import sys
from pathlib import Path

import click

from fp4audit.capture.destinations import require_writable
from fp4audit.cli.options import allowance_option, expect_option, path_argument, preset_option
from fp4audit.errors import InputError
from fp4audit.files import written_whole
from fp4audit.render.escaping import printable
from fp4audit.wording import say

_ELSEWHERE = "Nothing was written. To see a new map, pass -o FILE, or -o - for standard output."


@click.command()
@expect_option
@preset_option
@allowance_option
@click.option("--as-run", is_flag=True, help="Ask of each layer the precision in which it ran.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, allow_dash=True),
    default="fp4audit.toml",
    show_default=True,
    metavar="FILE",
    help="A new file, or - for standard output.",
)
@path_argument("paths", nargs=-1, required=True, metavar="AUDIT...")
def init(
    paths: tuple[Path, ...],
    expect: str | None,
    preset: str | None,
    allow_high_precision: float | None,
    as_run: bool,
    output: Path,
) -> None:
    """Write a precision map from a saved audit, to review and commit.

    Without --as-run, a layer that fell back is written as it was requested, so the gate fails
    until it is mended or accepted. No file is ever replaced.
    """
    from fp4audit.checks import RULES
    from fp4audit.kernels.classifier import Classifier
    from fp4audit.loading.inputs import load_job
    from fp4audit.policy.loading import settings_from
    from fp4audit.policy.table import Table
    from fp4audit.render.policy_draft import departures, draft
    from fp4audit.verdict.judge import EXIT_CODES, judge

    # Settings that exist already are left out: they may be what the new map is to replace.
    settings = settings_from(
        Table({}, ""), preset=preset, expect=expect, allow_high_precision=allow_high_precision
    )
    audit = load_job(paths, Classifier())
    if not audit.run.is_probed:
        raise InputError("a map needs the layers' names, which only `fp4audit check` records")
    report = judge(audit, settings, RULES)
    if report.precision_gaps:
        for gap in report.precision_gaps:
            say(printable(f"missing evidence: {gap.message} {gap.fix or ''}".strip()))
        say("wrote nothing: a map needs a run that shows every layer")
        sys.exit(EXIT_CODES["inconclusive"])
    _write(draft(report, preset, as_run), output)
    if audit.rehearsal and report.missing_ranks:
        say(f"the map lacks other stages' layers; --rehearse auto/{audit.run.world_size} shows all")
    refused = departures(report, as_run)
    pinned = [finding for finding in departures(report, as_run=False) if finding not in refused]
    for finding in pinned:
        say(f"accepted as it ran: {finding.message}.")
    for finding in refused:
        say(f"not accepted: {finding.message}. The table that would accept it is a comment.")
    if any(f.severity in settings.failing_severities for f in report.findings if f not in pinned):
        say("this run fails under the map; `fp4audit report` shows why")


def _write(text: str, path: Path) -> None:
    from fp4audit.policy.files import FILE_NAME, PYPROJECT, config_above, has_tool_table

    if str(path) == "-":
        click.echo(text.encode(), nl=False)
        return
    if os.path.lexists(path):
        raise InputError(f"{path} exists. {_ELSEWHERE}")
    if path.name == PYPROJECT:
        raise InputError(
            f"{path} is read only under [tool.fp4audit], and a map has no such table. Leave out "
            f"-o to write {FILE_NAME}."
        )
    if path.name == FILE_NAME and has_tool_table(path.with_name(PYPROJECT)):
        raise InputError(f"{path.with_name(PYPROJECT)} holds settings already. {_ELSEWHERE}")
    if path.name == FILE_NAME and (hidden := config_above(path.resolve().parent)):
        raise InputError(f"{path} would hide the settings in {hidden}. {_ELSEWHERE}")
    require_writable(path)
    try:
        with written_whole(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot write the map: {error.strerror}") from error
    use = "" if path.name == FILE_NAME else f"; it is read only with --config {path}"
    say(f"wrote {path}{use}")
