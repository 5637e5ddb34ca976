"""What `check` and `report` share: their options, and the way from an audit to an exit code."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from fp4audit.capture.destinations import discard, require_audit_or_nothing
from fp4audit.cli import options
from fp4audit.cli.output import claim_outputs, show
from fp4audit.errors import InputError
from fp4audit.render import formats

if TYPE_CHECKING:
    from fp4audit.audit.model import Audit
    from fp4audit.policy.settings import Settings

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
    click.option("--ranks", metavar="LIST", help="Only these were meant to be recorded: 0,8-15."),
    click.option(
        "--links",
        metavar="SPEEDS",
        help="A GPU's GB/s each way, to estimate a rehearsal's traffic: nvlink=450,network=50.",
    ),
    click.option(
        "--save",
        metavar="FILE",
        help="Where to save the audit. In a folder, each node's gets a name of its own.",
    ),
    options.path_option(
        "--share", help="Pack the run as a .tar.xz for a bug report, without environment or paths."
    ),
)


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

    def prepare(self, inputs: Iterable[Path], stem: str, beside: Sequence[Path] = ()) -> "Settings":
        """Refuse bad options now rather than after the job has run, and clear earlier results.

        `stem` is as for `save_path`, and `beside` are further files that will be written.
        """
        from fp4audit.figures.links import Links
        from fp4audit.policy.loading import load_settings

        if self.share and not self.share.name.endswith(".tar.xz"):
            raise InputError(f"--share {self.share}: the name must end in .tar.xz")
        audits = [self.save_path(stem)] if self.save else []
        saved = [*audits, *filter(None, [self.share]), *beside]
        claim_outputs(self.outputs, formats.REPORT, inputs, self.config, saved)
        for path in audits:
            require_audit_or_nothing(path)
        discard(saved)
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
        is_folder = path.is_dir() or str(self.save).endswith(os.sep)
        return path / f"{stem}{SUFFIX}" if is_folder else path

    def conclude(self, audit: "Audit", settings: "Settings") -> NoReturn:
        from fp4audit.checks import RULES
        from fp4audit.render import github
        from fp4audit.verdict.judge import judge

        report = judge(audit, settings, RULES)
        show(report, formats.REPORT, self.format_name, self.outputs)
        github.publish(report)
        sys.exit(report.exit_code)
