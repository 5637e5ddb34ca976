"""A machine that was slower for one run is not held against the job."""

import pytest
from support import ROOT, fp4audit, saved

from fp4audit.audit.model import IdleTime
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job

FAST, SLOW = (ROOT / "tests" / "data" / "step" / f"{x}_host.fp4audit.xz" for x in ("fast", "slow"))


def compare(candidate, *options):
    return fp4audit("compare", FAST, candidate, "--format", "json", *options)


def test_the_same_job_on_a_slower_host_raises_no_alarm():
    result = compare(SLOW)

    assert (result.code, result.json["findings"]) == (0, [])
    assert result.json["speedup"] == pytest.approx(0.53, abs=0.01)
    assert "slower or busier machine" in " ".join(result.json["notes"])


def test_nor_does_it_pass_a_gate():
    result = compare(SLOW, "--max-slowdown", 10)

    assert (result.code, "slower or busier machine" in result.gaps) == (3, True)


def more_launches(audit):
    audit.kernels[0].calls += 100


def longer_kernels(audit):
    audit.ranks[0].busy_us *= 2.5


def a_slow_loader(audit):
    audit.idle_times.append(IdleTime(0, "data-loading", 12_000, "data.py:7"))


def far_longer_steps(audit):
    for step in audit.steps:
        step.duration_us = step.duration_us and 2 * step.duration_us


@pytest.mark.parametrize("change", [more_launches, longer_kernels, a_slow_loader, far_longer_steps])
def test_what_the_host_does_not_explain_is_slower(change, tmp_path):
    change(audit := load_job([SLOW], Classifier()))

    result = compare(saved(audit, tmp_path), "--max-slowdown", 10)

    assert (result.code, len(result.findings("max-slowdown"))) == (1, 1)
