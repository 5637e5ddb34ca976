import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fp4audit.capture.destinations import discard
from fp4audit.cli.options import config_option, path_argument, path_option, profiler_options
from fp4audit.cli.output import claim_outputs
from fp4audit.errors import InputError
from fp4audit.wording import say

if TYPE_CHECKING:
    from fp4audit.doctor.results import Result

_STYLES = {"ok": "green", "absent": "dim", "unproven": "bold yellow", "wrong": "bold red"}
_ARCHIVE = Path("fp4audit-doctor.tar.xz")


@click.command()
@profiler_options
@config_option
@click.option(
    "--python", metavar="PROGRAM", help="The job's interpreter, if it is not the usual one."
)
@path_option("--share", help=f"Where to pack the run. Default: {_ARCHIVE}.")
@path_argument("archive", required=False)
def doctor(
    profiler: str,
    nsys_path: Path | None,
    nsys_options: tuple[str, ...],
    config: Path | None,
    python: str | None,
    share: Path | None,
    archive: Path | None,
) -> None:
    """Check this machine, and prove the verdicts on known faults under each recipe that it runs.

    Exits 0 if they are right, 1 if one is wrong, and 3 if something could not be shown. Given the
    ARCHIVE of an earlier `doctor`, it examines that instead, and needs no GPU.
    """
    from fp4audit.capture.command import job_python
    from fp4audit.doctor.examine import examine, examine_archive, record
    from fp4audit.doctor.results import OK, exit_code
    from fp4audit.policy.loading import load_settings

    settings = load_settings(config)
    if archive and share:
        raise InputError(f"--share packs a new run, and {archive} is packed already")
    if python and not shutil.which(python):
        raise InputError(f"--python {python}: no such program")
    if share:
        if not share.name.endswith(".tar.xz"):
            raise InputError(f"--share {share}: the name must end in .tar.xz")
        claim_outputs([], {}, [], config, [share])
        discard([share])
    if archive:
        _show(results := examine_archive(archive, settings))
        sys.exit(exit_code(results))
    say("auditing small layers with known faults under each recipe; this takes about a minute")
    with tempfile.TemporaryDirectory(prefix="fp4audit-", ignore_cleanup_errors=True) as folder:
        record(Path(folder), python or job_python(), profiler, nsys_path, nsys_options)
        _show(results := examine(Path(folder), settings))
        if share or any(result[:2] == ("GPU", OK) for result in results):
            _pack(Path(folder), share or _ARCHIVE)
    sys.exit(exit_code(results))


def _show(results: "list[Result]") -> None:
    from rich.table import Table

    from fp4audit.render.terminal import make_console
    from fp4audit.render.terminal_table import plain

    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for subject, status, detail in results:
        table.add_row(plain(subject), plain(status, _STYLES[status]), plain(detail))
    make_console(sys.stdout).print(table)


def _pack(folder: Path, target: Path) -> None:
    """A folder that cannot be written changes no result."""
    from fp4audit import scrub

    try:
        scrub.pack([folder], target)
    except InputError as error:
        say(f"{error}; choose another place with --share")
        return
    say(
        f"packed the run as {target}, which `fp4audit doctor` and `fp4audit report` replay. It "
        "holds these layers' kernels and timings, the GPU's model and the libraries' versions, but "
        "no environment, paths or host name. Nothing was sent. If this GPU runs NVFP4 or MXFP8, or "
        "a line above is wrong, please attach it to an issue: it becomes one of our tests."
    )
