"""`compare` on the gradients of real jobs on the CPU."""

import functools
import re
import subprocess
import sys

import pytest
from support import JOBS, fp4audit, free_port, needs_torch

from fp4audit.audit import store

pytestmark = needs_torch
JOB, RULE = JOBS / "against_bf16.py", "gradient-differs"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The audit of the job with these words, and what it printed."""

    @functools.cache
    def checked(words):
        folder, command = tmp_path_factory.mktemp("job"), [JOB, *words.split()]
        if "sharded" in words:
            launcher = ("-m", "torch.distributed.run", "--master-port", free_port())
            command = ["--", sys.executable, *launcher, "--nproc-per-node", 2, *command]
        path = folder / "run.fp4audit"
        result = fp4audit("check", "--profiler", "torch", "--save", path, *command, cwd=folder)
        assert "Not everything was observed" not in result.text
        return path, result.stderr

    return checked


@pytest.fixture
def compare(run):
    return lambda *both: fp4audit("compare", "--format", "json", *(run(x)[0] for x in both))


@pytest.mark.parametrize(
    ("base", "candidate", "step", "error"),
    [
        ("bf16", "bf16", 12, 0),
        ("bf16", "fp8 compiled", 12, 0.06),
        ("bf16", "fp8 clipped microbatches rootless draws", 12, 0.06),
        ("experts", "fp4 experts", 12, 0.2),
        ("fast", "fp8 fast", 1, 0.06),
    ],
)
def test_healthy_runs_have_their_formats_error(compare, base, candidate, step, error):
    result = compare(base, candidate)

    gradients = result.json["gradients"]
    assert (result.findings(RULE), gradients["step"], len(gradients["layers"])) == ([], step, 9)
    assert gradients["median_error"] == pytest.approx(error, rel=0.25)
    assert (gradients["common_factor"] < 0.1) == ("clipped" in candidate)


@pytest.mark.parametrize(
    ("base", "candidate", "modules", "cause"),
    [
        ("bf16", "fp8 halved", ["layers.1.up", "layers.1.down"], r"times 0\.(49|50)"),
        ("bf16", "fp4 wrong_wgrad", ["layers.2.up"], "another way"),
        ("sharded", "fp8 sharded wrong_wgrad", ["layers.2.up"], "another way"),
    ],
)
def test_faulty_layers_stand_out(compare, base, candidate, modules, cause):
    result = compare(base, candidate)

    (finding,) = result.findings(RULE)
    assert (result.code, finding["modules"]) == (1, modules)
    assert re.search(cause, finding["cause"])


def test_a_fault_of_all_layers_is_found(compare):
    result = compare("bf16", "fp8 margin")

    # Its errors lie on both sides of max_error, so not every layer is named.
    assert len(result.findings(RULE)) == 1 and result.json["gradients"]["median_error"] > 0.5


@pytest.mark.parametrize(
    ("base", "candidate", "why"),
    [
        ("bf16", "other_data", "saw different data"),
        ("bf16", "other_seed", "the weights differ"),
        ("bf16", "indexed rootless", "not known whether"),
        ("dropout", "dropout draws", "masks of dropout"),
    ],
)
def test_runs_that_are_no_twins_are_not_compared(compare, base, candidate, why):
    result = compare(base, candidate)

    assert (result.findings(RULE), result.json["gradients"]["layers"]) == ([], [])
    assert why in " ".join(result.json["notes"])


def test_only_untimed_steps_are_sketched_and_the_job_is_unchanged(run):
    path, printed = run("dropout")
    alone = subprocess.run([sys.executable, JOB, "dropout"], capture_output=True, text=True)

    assert {each.step for each in store.load(path).sketches} == {1, 12}
    assert re.findall("state .*", printed)[:11] == alone.stdout.splitlines()[:11] != []
