"""`watch` on what stock trainers do as they start. These are imitations, on the CPU."""

import os
from pathlib import Path

import pytest
from support import JOBS, fp4audit, needs_torch
from watching import course, looked_at, report

pytestmark = needs_torch


def report_on(case, folder):
    path = os.pathsep.join(filter(None, (str(JOBS), os.environ.get("PYTHONPATH"))))
    job = Path(__file__).with_name("like_trainers.py")
    watched = fp4audit("watch", "--save", "watch", job, case, cwd=folder, env={"PYTHONPATH": path})
    assert watched.code == 0, watched.stderr
    return report(folder)


def test_a_load_that_steps_an_inner_optimizer_hides_no_step(tmp_path):
    result = report_on("resumed_after_100", tmp_path)

    assert (result.code, result.json["campaign"]["first_step"]) == (0, 101)
    assert looked_at(result) == [102, 112]


@pytest.mark.parametrize(("case", "step"), [("fresh", 12), ("pretrained", 2)])
def test_only_loaded_weights_get_an_early_verdict_on_their_numbers(tmp_path, case, step):
    assert course(report_on(case, tmp_path)) == [("wrong-result", ["layers.2"], None, step, None)]
