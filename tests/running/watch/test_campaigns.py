"""What `watch` finds in real jobs on the CPU, and when."""

import json
import shlex
import subprocess
import sys

import pytest
from scripts import torchrun
from support import JOBS, needs_torch
from watching import CAMPAIGN, campaign, course, looked_at, marks, report, watch

pytestmark = needs_torch


def bare(folder, *words):
    (place := folder / "bare").mkdir()
    command = list(map(str, [*CAMPAIGN, *words]))
    return subprocess.run(command, cwd=place, capture_output=True, text=True, check=True)


def test_a_healthy_job_is_unchanged_and_quiet(tmp_path):
    watched, alone = campaign(tmp_path, 65, every=30), bare(tmp_path, 65)
    result = report(tmp_path)

    assert (watched.code, watched.stdout, watched.stderr) == (0, alone.stdout, alone.stderr)
    saved = [(each / "checkpoint.pt").read_bytes() for each in (tmp_path, tmp_path / "bare")]
    assert saved[0] == saved[1]
    assert {each.name for each in tmp_path.iterdir()} == {"bare", "checkpoint.pt", "watch"}
    assert (result.code, result.json["numbers_judged"], course(result)) == (0, 1, [])
    assert marks(result, "evaluation") == marks(result, "save") == [21, 41, 61]
    assert {12, 21, 31, 41, 61} <= set(looked_at(result))
    assert (result.json["campaign"]["last_step"], result.json["campaign"]["has_ended"]) == (
        65,
        True,
    )


def test_a_compiled_job_is_judged_and_never_compiled_again(tmp_path):
    words = (45, "compiled", "glitch=41")
    watched, alone = campaign(tmp_path, *words), bare(tmp_path, *words)
    result = report(tmp_path)

    assert watched.stdout == alone.stdout
    assert (result.json["numbers_judged"], result.json["gaps"]) == (1, [])
    assert [(rule, step) for rule, _, _, step, _ in course(result)] == [("wrong-result", 41)]


def test_each_finding_is_dated_and_told_once(tmp_path):
    words = (75, "glitch=21", "high=33", "mended=55", "dead=67")
    watched = watch(tmp_path, "--on-finding", "cat >> told", "--", *CAMPAIGN, *words)
    result = report(tmp_path)

    assert (watched.code, result.code) == (0, 1)
    assert ("wrong-result", ["layers.2"], 12, 21, 31) in course(result)
    assert ("precision-fallback", ["layers.1"], 31, 41, 61) in course(result)
    assert ("dead-gradients", ["layers.2"], 65, 72, None) in course(result)
    said = [watched.stderr.count(f"{word}[precision-fallback]") for word in ("error", "cleared")]
    assert said == [1, 1]
    told = map(json.loads, (tmp_path / "told").read_text().splitlines())
    assert sorted((x["rule"], x["step"]) for x in told) == sorted(x[::3] for x in course(result))
    high = [gemm for gemm in result.json["gemms"] if gemm["until_step"]]
    assert {(g["module"], g["executed"], g["until_step"]) for g in high} == {
        ("layers.1", "fp32", 51)
    }


def test_a_model_that_an_evaluation_leaves_in_eval_mode(tmp_path):
    campaign(tmp_path, 30, "stays_in_eval=20", every=200)
    result = report(tmp_path)

    layers = ["layers.0", "layers.1", "layers.2"]
    assert course(result) == [("precision-fallback", layers, 12, 22, None)]
    assert "model.train()" in result.findings("precision-fallback")[0]["fix"]
    assert {gemm["executed"] for gemm in result.json["gemms"]} == {"fp8", "fp32"}


def test_a_layer_that_is_swapped_in_is_followed(tmp_path):
    campaign(tmp_path, 55, "swapped=15", "plain=45")
    result = report(tmp_path)

    assert course(result) == [("precision-fallback", ["layers.0"], 41, 51, None)]
    assert "never converted" in result.findings("precision-fallback")[0]["cause"]
    assert result.json["gaps"] == []


def test_eval_mode_in_every_step_is_no_evaluation(tmp_path):
    campaign(tmp_path, 45, "routine=1", every=200)
    result = report(tmp_path)

    assert (result.code, marks(result, "evaluation")) == (0, [21, 41])
    assert len(looked_at(result)) < 10


@pytest.mark.parametrize(("optimizer", "restart", "last"), [("adam", 41, 65), ("sgd", 42, 66)])
def test_a_kill_and_a_resume_give_one_series(tmp_path, optimizer, restart, last):
    """SGD keeps no count, so its steps go on from the last that was seen."""
    words = (65, "resumes", "killed=47", optimizer)
    codes = [campaign(tmp_path, *words).code for _ in range(2)]
    result = report(tmp_path)

    assert (codes, result.code, course(result)) == ([-9, 0], 0, [])
    assert (marks(result, "restart"), result.json["campaign"]["last_step"]) == ([restart], last)
    assert looked_at(result) == sorted(set(looked_at(result)))


def test_a_fault_of_the_first_steps_after_a_resume(tmp_path):
    campaign(tmp_path, 25)
    campaign(tmp_path, 35, "resumes", "high=21", "mended=22", "glitch=22")

    assert sorted(course(report(tmp_path))) == [
        ("precision-fallback", ["layers.1"], 20, 21, 23),
        ("wrong-result", ["layers.2"], 20, 22, 23),
    ]


def test_elastic_restarts_and_a_fault_on_one_rank(tmp_path):
    job = shlex.join(map(str, [CAMPAIGN[1], 45, "resumes", "killed=25", "high=35", "rank=1"]))
    launcher = torchrun("--nproc-per-node 2 --max-restarts 3 --monitor-interval 0.1")

    watched = watch(tmp_path, "--", *shlex.split(f"{launcher} {job}"))
    result = report(tmp_path)

    assert (watched.code, marks(result, "restart"), result.json["gaps"]) == (0, [21], [])
    assert result.findings("precision-fallback")[0]["ranks"] == [1]
    assert sorted(course(result)) == [
        ("precision-fallback", ["layers.1"], 32, 41, None),
        ("rank-mismatch", ["layers.1"], 32, 41, None),
    ]


@pytest.mark.parametrize(("word", "found"), [("learnt", []), ("outlier", [("range-drift", 21)])])
def test_a_flushed_gradient_is_no_harm_in_tokens_that_have_next_to_none(tmp_path, word, found):
    watch(tmp_path, JOBS / "gradient_range.py", word)
    result = report(tmp_path)

    assert (result.code, [(rule, step) for rule, _, _, step, _ in course(result)]) == (0, found)


@pytest.mark.parametrize(("form", "steps"), [("nvfp4", [31]), ("mxfp8", [])])
def test_weak_channels_that_appear_in_mid_run(tmp_path, form, steps):
    job = (sys.executable, JOBS / "weak_channels.py", form, "--weak-from", 25, "--steps", 52)
    watch(tmp_path, "--", *job)
    result = report(tmp_path)

    assert result.code == 0
    assert [step for _, _, _, step, _ in course(result)] == steps


def test_rounding_that_sharp_attention_amplifies_is_no_fault_of_the_compiler(tmp_path):
    watch(tmp_path, JOBS / "learning_gpt.py", 1200)
    result = report(tmp_path)

    assert (course(result), len(looked_at(result)) > 100) == ([], True)
