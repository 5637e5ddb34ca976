"""What `check` and `report` share: their options, and the way from an audit to an exit code."""

import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from fp4audit.capture import destinations
from fp4audit.cli import options
from fp4audit.cli.output import Outputs, claim, require_archive_name
from fp4audit.errors import InputError
from fp4audit.render import formats

if TYPE_CHECKING:
    from fp4audit.audit.model import Audit
    from fp4audit.policy.settings import Settings
    from fp4audit.verdict.judge import Report

judging_options = options.together(
    options.expect_option,
    options.config_option,
    options.preset_option,
    options.output_options(formats.REPORT),
    click.option(
        "--fail-on",
        type=click.Choice(["error", "warning"]),
        help="The least severity that fails. Default: error.",
    ),
    options.allowance_option,
    options.ranks_option,
    click.option(
        "--links",
        metavar="SPEEDS",
        help="A GPU's GB/s each way, to estimate a rehearsal's traffic: nvlink=450,network=50.",
    ),
    click.option(
        "--save",
        metavar="FILE",
        help="Where to save the audit. In a folder, each task's gets a name of its own.",
    ),
    options.path_option(
        "--share", help="Pack the run as a .tar.xz for a bug report, without environment or paths."
    ),
)


def pause_garbage_collection() -> None:
    """A large job has millions of rows and no cycles, which it would walk over and over."""
    gc.disable()
    for afterwards in (gc.enable, gc.freeze):
        click.get_current_context().call_on_close(afterwards)


@dataclass(frozen=True)
class Judging:
    expect: str | None
    format_name: str
    outputs: tuple[Path, ...]
    fail_on: str | None
    allow_high_precision: float | None
    ranks: str | None
    save: str | None
    share: Path | None
    config: Path | None = None
    preset: str | None = None
    links: str | None = None

    @cached_property
    def reports(self) -> Outputs:
        return Outputs(formats.REPORT, self.format_name, self.outputs)

    @property
    def saves_in_folder(self) -> bool:
        return self.save is not None and (self.save.endswith(os.sep) or Path(self.save).is_dir())

    @property
    def saves_one_file(self) -> bool:
        return bool(self.save) and not self.saves_in_folder

    def prepare(self, inputs: Sequence[Path], stem: str) -> "Settings":
        """Refuse bad options now rather than after the job has run. `stem` is `save_path`'s."""
        from fp4audit.figures.links import Links
        from fp4audit.policy.loading import load_settings

        require_archive_name(self.share)
        files = self.reports.kinds()
        if self.save:
            files.append((self.save_path(stem), destinations.AUDIT))
        if self.share:
            files.append((self.share, destinations.PACKED_RUN))
        claim(files, inputs)
        settings = load_settings(
            self.config,
            preset=self.preset,
            expect=self.expect,
            fail_on=self.fail_on,
            allow_high_precision=self.allow_high_precision,
            ranks=self.ranks,
        )
        return replace(settings, links=None if self.links is None else Links.parse(self.links))

    def save_path(self, stem: str) -> Path:
        """`--save`, with a file named `stem` added if it is a folder."""
        from fp4audit.audit.store import SUFFIX

        path = Path(self.save or ".")
        return path / f"{stem}{SUFFIX}" if self.saves_in_folder else path

    def conclude_campaign(self, folder: Path, settings: "Settings") -> NoReturn:
        from fp4audit.watch.report import campaign_report
        from fp4audit.watch.views import WRITERS

        for name in ("expect", "preset", "ranks", "allow_high_precision", "save", "share"):
            if getattr(self, name) is not None:
                raise InputError(
                    f"--{name.replace('_', '-')} does not apply to {folder}: its looks were judged "
                    "as they came, by the options of `watch`"
                )
        outputs = Outputs(WRITERS, self.format_name, self.outputs)
        _show(campaign_report(folder, settings), outputs)

    def conclude(self, audit: "Audit", settings: "Settings") -> NoReturn:
        from fp4audit.checks import RULES
        from fp4audit.verdict.judge import judge

        _show(judge(audit, settings, RULES), self.reports)


def _show(report: "Report", outputs: Outputs) -> NoReturn:
    from fp4audit.render import github

    outputs.show(report)
    github.publish(report)
    sys.exit(report.exit_code)
