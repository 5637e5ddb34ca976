import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fp4audit.capture.destinations import PACKED_RUN, require_replaceable
from fp4audit.capture.earlier import Earlier
from fp4audit.cli.options import config_option, path_argument, path_option, profiler_options
from fp4audit.cli.output import claim, require_archive_name, with_settings
from fp4audit.errors import InputError
from fp4audit.files import scratch_folder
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
    require_archive_name(share)
    if share:
        claim([(share, PACKED_RUN)], with_settings([], config))
    if archive:
        _show(results := examine_archive(archive, settings))
        sys.exit(exit_code(results))
    say("auditing small layers with known faults under each recipe; this takes about a minute")
    with scratch_folder() as folder:
        record(folder, python or job_python(), profiler, nsys_path, nsys_options)
        _show(results := examine(folder, settings))
        if share or any(result[:2] == ("GPU", OK) for result in results):
            _pack(folder, share or _ARCHIVE, is_proven=exit_code(results) == 0)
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


def _pack(folder: Path, target: Path, is_proven: bool) -> None:
    """Packs the run if it can, and sets an earlier archive aside unless this run is proven."""
    from fp4audit.loading import scrub

    earlier = Earlier()
    try:
        require_replaceable(target, PACKED_RUN)
        if not is_proven:
            earlier.set_aside(target)
        scrub.pack([folder], target)
    except InputError as error:
        earlier.restore(target)
        say(f"{error}; choose another place with --share")
        return
    earlier.tell()
    say(
        f"packed the run as {target}, which `fp4audit doctor` and `fp4audit report` replay. It "
        "holds these layers' kernels and timings, the GPU's model and the libraries' versions, but "
        "no environment, paths or host name. Nothing was sent. If this GPU runs NVFP4 or MXFP8, or "
        "a line above is wrong, please attach it to an issue: it becomes one of our tests."
    )
