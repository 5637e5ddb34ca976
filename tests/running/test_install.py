"""Installs fp4audit as a user would, outside the checkout. pip needs its index for this."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import EXAMPLES, RECORDINGS, ROOT

WORKFLOW = (EXAMPLES / "ci" / "github-actions.yml").read_text()
INSTALL_STEP, AUDIT_STEP = re.findall(r"run: \|\n((?: {10}.*\n)+)", WORKFLOW)


def run_step(script, folder, **variables):
    """As a GitHub runner runs a step."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"RUNNER_TEMP": str(folder), **variables}
    return subprocess.run(["bash", "-e", "-c", script], cwd=folder, env=environment).returncode


def assert_judges_a_recording(folder):
    def fp4audit(*arguments):
        program = folder / "fp4audit" / "bin" / "fp4audit"
        return subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)

    shutil.copy(RECORDINGS / "outside_autocast.fp4audit", folder / "run.fp4audit")

    assert fp4audit("init", "--preset", "strict", "run.fp4audit").returncode == 0
    judged = fp4audit("report", "-o", "report.html", "run.fp4audit")

    assert (judged.returncode, "4 linear layers ran in BF16" in judged.stdout) == (1, True)
    assert "4 linear layers ran in BF16" in (folder / "report.html").read_text()
    return fp4audit


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix() for path in files}


def test_a_wheel_is_whole_and_runs_the_github_workflow(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    needed = files_under(ROOT / "src" / "fp4audit") | {
        f"rules/{name}" for name in files_under(ROOT / "rules")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert needed <= {name.removeprefix("fp4audit/") for name in archive.namelist()}

    assert run_step(INSTALL_STEP, tmp_path, FP4AUDIT_SOURCE=str(wheel)) == 0
    fp4audit = assert_judges_a_recording(tmp_path)

    (tmp_path / "train.py").write_text("print('no training')")
    assert run_step(AUDIT_STEP, tmp_path) == 3
    assert set(re.findall(r"audit/(\w+\.\w+)", WORKFLOW)) <= files_under(tmp_path / "audit")

    pip = tmp_path / "fp4audit" / "bin" / "pip"
    subprocess.run([pip, "install", "-q", EXAMPLES / "plugin"], check=True)
    assert "banned-scaling (error)" in fp4audit("rules").stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_last_commit_installs_from_a_git_url(tmp_path):
    assert run_step(INSTALL_STEP, tmp_path, FP4AUDIT_SOURCE=f"git+{ROOT.as_uri()}") == 0

    assert_judges_a_recording(tmp_path)
