"""The user's line behind a finding, as a code host names it."""

import os
from pathlib import Path
from typing import NamedTuple

from fp4audit.audit.model import Audit
from fp4audit.verdict.finding import Finding


class Location(NamedTuple):
    file: str
    line: int | None = None


def location_of(finding: Finding) -> Location | None:
    if not finding.where.source:
        return None
    file, _, line = finding.where.source.rpartition(":")
    if file and line.isdecimal() and len(line) < 10:
        return Location(_in_repository(file), int(line) or None)
    return Location(_in_repository(finding.where.source))


def location_of_run(audit: Audit) -> Location:
    """What stands for the whole run: its script, or else the file that was read."""
    words = (audit.run.command or "").split()
    files = (gemm.source.rpartition(":")[0] for gemm in audit.gemms if gemm.source)
    script = next((word for word in words if word.endswith(".py")), None) or next(files, None)
    return Location(_in_repository(script or next(iter(words), ".")))


def _in_repository(file: str) -> str:
    """An audit names files from the job's folder, and a code host from the repository's top."""
    here = Path.cwd()
    top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), None)
    top = top or Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    # Unlike Path.is_file, this is false for a name that the system refuses.
    if here.is_relative_to(top) and os.path.isfile(file):  # noqa: PTH113
        return (here.relative_to(top) / file).as_posix()
    return file
