"""The Python API, and the pytest example that shows it."""

import json
import os
import subprocess
import sys

import pytest
from support import EXAMPLES, RECORDINGS

import fp4audit

FAULTY = RECORDINGS / "outside_autocast.fp4audit"


def test_a_result_tells_what_ran():
    result = fp4audit.report(FAULTY)

    assert (result.verdict, result.passed, bool(result)) == ("fail", False, False)
    assert result.findings[0].rule == "precision-fallback"
    assert result.precisions("layers.{0-2}.*") == {"fp8"}
    assert result.precisions("layers.*", "dgrad") == {"fp8", "bf16"}
    assert "4 linear layers ran in BF16" in str(result)
    assert json.loads(result.render("json"))["verdict"] == "fail"


def test_a_wrong_question_raises():
    with pytest.raises(LookupError, match=r"layers\.9"):
        fp4audit.report(FAULTY).precisions("layers.9.*")
    with pytest.raises(fp4audit.InputError, match="the nearest is 'nvfp4'"):
        fp4audit.load_settings(expect="fp4")
    with pytest.raises(fp4audit.InputError, match="no such script"):
        fp4audit.check("gone.py")


def test_every_exported_name_loads():
    assert all(getattr(fp4audit, name) for name in fp4audit.__all__)


@pytest.mark.parametrize("arguments", [("-c", "import fp4audit"), ("-m", "fp4audit", "--help")])
def test_importing_and_help_load_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]

    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())

    assert "fp4audit.errors" in loaded
    assert not loaded & {"jinja2", "numpy", "pynvml", "rich", "sqlite3", "tensorboardX", "torch"}
    assert not loaded & {"fp4audit.api", "fp4audit.config"}


@pytest.mark.parametrize(
    ("name", "says"), [("clean_current", "2 passed"), ("outside_autocast", "widen the autocast")]
)
def test_the_pytest_example(name, says):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "ci/test_precision.py"],
        cwd=EXAMPLES,
        env=os.environ | {"AUDIT": str(RECORDINGS / f"{name}.fp4audit")},
        capture_output=True,
        text=True,
    )

    assert says in done.stdout
    assert (done.returncode == 0) == (name == "clean_current")
