"""The real frameworks, where they are installed. CONTRIBUTING.md says how."""

from importlib import metadata

import pytest
from support import ROOT

JOBS = ROOT / "tests" / "upstream" / "jobs"


def release(package):
    try:
        return ".".join(metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return None


def needs(package, number=None):
    is_there = release(package) and number in (None, release(package))
    return pytest.mark.skipif(not is_there, reason=f"needs {package} {number or ''}")
