"""Hand-written FP8 layers, right and wrong, in real jobs on the CPU."""

import re
import subprocess
import sys

import pytest
from support import JOBS, fp4audit, needs_torch

from fp4audit.audit import store

pytestmark = needs_torch
JOB = JOBS / "own_layer.py"
HEALTHY = ["plain", "transposed", "biased", "frozen", "resting", "warming", "master"]
DO_MORE = ["activated", "preactivated", "multiplied"]
FAULTY = ["stale", "shifted", "doubled", "clipped", "orphaned", "unsynced_master"]


def check(folder, *arguments):
    return fp4audit("check", "--profiler", "torch", "--format", "json", *arguments, cwd=folder)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return check(tmp_path_factory.mktemp("job"), JOB, *HEALTHY, *DO_MORE, *FAULTY)


def test_healthy_layers_have_their_recipes_error(result):
    rows = [row for row in result.json["numerics"] if row["module"] in HEALTHY]

    assert len(rows) == 3 * len(HEALTHY) - 1
    for row in rows:
        assert row["error"] == pytest.approx(row["recipe_error"], rel=0.1), row
        assert 0.02 < row["error"] < 0.045, row
        assert row["gain"] == pytest.approx(1, abs=0.01), row


def test_wrong_results_name_their_layers_and_passes(result):
    found = {tuple(f["modules"]): f for f in result.findings("wrong-result")}

    assert result.code == 1
    assert found.keys() == {("doubled",), ("stale", "shifted", "clipped")}
    assert "a factor of 2," in found["doubled",]["cause"]
    wrong = {(r["module"], r["pass"]) for r in result.json["numerics"] if (r["error"] or 0) > 0.1}
    assert wrong == {("shifted", "wgrad")} | {(x, "fprop") for x in ("stale", "doubled", "clipped")}


def test_a_layer_that_does_more_than_a_product_is_unjudged(result):
    unjudged = {
        (row["module"], row["unjudged"]) for row in result.json["numerics"] if row["unjudged"]
    }

    assert unjudged == {(name, "not-a-product") for name in DO_MORE}


def test_weights_that_master_copies_never_reach(result):
    (finding,) = result.findings("weights-not-updated")

    assert finding["modules"] == ["orphaned", "unsynced_master"]


def test_an_orphan_is_told_from_masters_that_are_warming_up(tmp_path):
    orphan, warming = (check(tmp_path, JOB, "plain", x) for x in ("orphaned", "warming_master"))

    (finding,) = orphan.findings("weights-not-updated")
    assert (finding["modules"], "no optimizer holds" in finding["cause"]) == (["orphaned"], True)
    assert not warming.findings("weights-not-updated")
    assert "weights-not-updated" not in warming.json["unjudged"]


def test_losses_gradients_and_random_state_are_those_of_the_bare_job(result):
    command = [sys.executable, JOB, *HEALTHY, *DO_MORE, *FAULTY]
    bare = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert len(bare.splitlines()) == 12
    assert re.findall("state .*", result.stderr) == bare.splitlines()


def test_a_job_that_ends_before_the_inspected_step_is_judged_by_the_first_look(tmp_path):
    result = check(tmp_path, "--steps=9", JOB, "doubled")

    assert [each["modules"] for each in result.findings("wrong-result")] == [["doubled"]]


def test_a_job_that_has_gone_nan_by_the_inspected_step_is_judged_by_the_first_look(tmp_path):
    result = check(tmp_path, JOB, "doubled", "poisoned")

    assert [each["modules"] for each in result.findings("wrong-result")] == [["doubled"]]
    assert [each["step"] for each in result.findings("dead-gradients")] == [6]


def test_the_first_look_does_not_vouch_for_a_rehearsal_that_has_gone_nan(tmp_path):
    start = "import runpy, torch; torch.distributed.init_process_group('gloo')"
    (job := tmp_path / "train.py").write_text(f"{start}; runpy.run_path({str(JOB)!r})")

    result = check(tmp_path, "--rehearse", "0/2", job, "poisoned")

    assert result.json["numerics"] and result.json["numbers_judged"] == 0


@pytest.mark.parametrize(("kind", "passes"), [("padded", {"dgrad"}), ("faint", {"fprop", "dgrad"})])
def test_flushed_tokens_count_unless_they_are_copies_of_one_input(tmp_path, kind, passes):
    """In this job a token's gradient is as small as its input."""
    findings = check(tmp_path, JOB, kind).findings("out-of-range")

    assert {name for each in findings for name in each["passes"]} == passes


@pytest.mark.parametrize(
    ("option", "reason"), [("--no-numerics", "--no-numerics"), ("--warmup=13", "job ended before")]
)
def test_what_was_not_looked_at_is_unjudged(tmp_path, option, reason):
    result = check(tmp_path, option, JOB, "doubled")

    assert reason in result.json["unjudged"]["wrong-result"]
    assert not result.findings("wrong-result")


def rows_of(result):
    return {(row["module"], row["pass"]): row["unjudged"] for row in result.json["numerics"]}


def test_layers_whose_input_needs_no_gradient(tmp_path):
    """A frozen one leaves no graph, so a wrong result of it could be that of any other function."""
    frozen = "[layer.requires_grad_(False) for layer in list(model.values())[1:]]\nheld ="
    script = JOB.read_text().replace(", requires_grad=True", "").replace("held =", frozen, 1)
    (tmp_path / "job.py").write_text(script)

    result = check(tmp_path, "job.py", "plain", "frozen", "multiplied")

    assert rows_of(result) == {
        ("plain", "fprop"): None,
        ("plain", "dgrad"): "discarded",
        ("plain", "wgrad"): None,
        ("frozen", "fprop"): None,
        ("multiplied", "fprop"): "not-a-product",
    }
    assert result.json["numbers_judged"] == 0.75


def test_a_backward_pass_may_follow_the_step_of_another_optimizer(tmp_path):
    loop = """
first, second = model["plain"], model["biased"]
optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (first, second)]
for _ in range(12):
    x = torch.randn(2, 160, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    for optimizer, output in zip(optimizers, (first(x), second(x))):
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
    (tmp_path / "job.py").write_text(JOB.read_text().partition("held =")[0] + loop)

    result = check(tmp_path, "job.py", "plain", "biased")

    assert {gemm["module"] for gemm in result.json["gemms"]} == {"plain", "biased"}
    assert result.json["numbers_judged"] == 1


def seen_shares(folder, *words):
    result = check(folder, "--save", "run.fp4audit", JOBS / "some_calls.py", *words)
    rows = store.load(folder / "run.fp4audit").numerics
    assert all(row.error < 0.05 for row in rows)
    return result, {(row.module, row.unjudged, row.seen_share) for row in rows if row.unjudged}


def test_a_pass_counts_for_the_share_of_its_calls_that_were_looked_at(tmp_path):
    result, partly = seen_shares(tmp_path)

    assert partly == {("activated", "not-a-product", 0.75), ("by_keyword", "bypassed", 0.25)}
    assert 0.85 < result.json["numbers_judged"] < 0.9
    assert "of by_keyword (9%): some calls of the layer went round" in result.gaps


def test_calls_after_the_probe_has_run_out_of_memory_are_unjudged(tmp_path):
    result, partly = seen_shares(tmp_path, "starved")

    assert {reason for _, reason, _ in partly} == {"memory"}
    assert result.json["numbers_judged"] == pytest.approx(0.5, abs=0.06)


IN_BACKWARD = "it began in a backward pass, as that step's loss is finite"
INHERITED = "they inherit it from the loss, so it began in that step's forward pass or earlier"


@pytest.mark.parametrize(
    ("job", "step", "cause", "evidence"),
    [
        ("loss 6 12", 6, INHERITED, "the loss is not finite from step 6 on"),
        ("loss 5 6 stops", 5, None, "the loss is not finite from step 5 on"),
        ("1 5 5", 6, INHERITED, "the loss is not finite from step 6 on"),
        ("1 8 8", 8, IN_BACKWARD, "in step 8, gradients were not finite in 1"),
        ("1 12 12", 12, IN_BACKWARD, "1, Wgrad: not finite, though its operands are"),
    ],
)
def test_a_run_that_turns_non_finite_is_dated(tmp_path, job, step, cause, evidence):
    result = check(tmp_path, "--save", "run.fp4audit", JOBS / "overflows.py", *job.split())
    again = fp4audit("report", "--format", "json", tmp_path / "run.fp4audit")

    (finding,) = result.findings("dead-gradients")
    assert (result.code, finding["step"], finding["cause"]) == (1, step, cause)
    assert evidence in finding["evidence"]
    assert again.findings("dead-gradients") == [finding]


def test_the_fix_for_an_inherited_nan_leads_to_its_layer_and_pass(tmp_path):
    job = (JOBS / "overflows.py", "1", "5", "5")
    (first,) = check(tmp_path, *job).findings("dead-gradients")

    advised = first["fix"].split("`")[1].split()
    (second,) = check(tmp_path, *advised, *job).findings("dead-gradients")

    assert (first["passes"], advised) == ([], ["--warmup", "5"])
    assert "1, Wgrad: not finite, though its operands are" in second["evidence"]
    assert "--warmup" not in second["fix"]


@pytest.mark.parametrize("job", ["loss 2 3 skips", "loss 5 5 stops"])
def test_a_passing_overflow_is_no_finding(tmp_path, job):
    result = check(tmp_path, JOBS / "overflows.py", *job.split())

    assert not result.findings("dead-gradients")
