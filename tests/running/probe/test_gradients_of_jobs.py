"""Gradients and weights, followed to the optimizer in real jobs on the CPU."""

import re
import subprocess
import sys

import pytest
from support import JOBS, fp4audit, free_port, needs_torch, report_on

from fp4audit.audit import store

pytestmark = needs_torch
JOB = JOBS / "sums.py"


def check(folder, *command):
    options = ("--profiler", "torch", "--format", "json")
    return fp4audit("check", *options, "--", sys.executable, *command, cwd=folder)


def alarms(result):
    loud = (each for each in result.json["findings"] if each["severity"] != "note")
    return {(each["rule"], *sorted(each["modules"])): each["cause"] for each in loud}


def test_each_fault_is_named_with_its_cause(tmp_path):
    found = alarms(check(tmp_path, JOB, "faulty"))

    assert found.keys() == {
        ("wrong-gradient", "assigned", "cleared"),
        ("wrong-gradient", "uncleared"),
        ("dead-gradients", "detached"),
        ("weights-disagree", "uncopied"),
    }
    assert "only what the last" in found["wrong-gradient", "assigned", "cleared"]
    assert "left over" in found["wrong-gradient", "uncleared"]


def test_healthy_layers_are_judged_and_train_as_when_bare(tmp_path):
    result = check(tmp_path, JOB, "healthy")
    bare = subprocess.run([sys.executable, JOB, "healthy"], capture_output=True, text=True)

    assert not alarms(result)
    errors = {row["module"]: row["error"] for row in result.json["gradients"]}
    assert errors.keys() == {"plain", "tied", "penalized", "masked", "moved", "mastered"}
    assert max(errors.values()) < 0.01
    assert re.findall("state .*", result.stderr)[:11] == bare.stdout.splitlines()[:11]


@pytest.mark.parametrize("word", ["probing", "by_value", "adversary", "skipping"])
def test_unusual_loops_raise_no_alarm(tmp_path, word):
    result = check(tmp_path, JOB, word)

    assert "plain" in {row["module"] for row in result.json["gradients"]}
    assert not alarms(result)


def test_a_long_sum_in_bf16_gets_a_warning(tmp_path):
    result = check(tmp_path, JOB, "long")

    assert alarms(result).keys() == {("lossy-accumulation", "plain")}
    (row,) = result.json["gradients"]
    assert row["calls"] == 1024
    assert row["rounding"] > 0.03


def test_a_script_of_five_steps_gets_its_numbers_judged(tmp_path):
    assert check(tmp_path, JOB, "short").json["numbers_judged"] == 1


@pytest.mark.parametrize(("word", "rules"), [("same", []), ("own_seeds", ["weights-disagree"])])
def test_replicas_are_held_against_each_other(tmp_path, word, rules):
    result = on_two_ranks(tmp_path, JOB.name, word)

    assert [rule for rule, _ in alarms(result)] == rules
    assert [row["strayed"] for row in result.json["gradients"]] == [0, 0]


def on_two_ranks(folder, job, *words):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    return check(folder, *launcher, JOBS / job, *words)


@pytest.mark.parametrize(
    "ways",
    [
        "ddp ddp_no_sync_views fsdp2 fsdp2_no_sync fsdp1 fsdp1_orig fsdp1_orig_no_sync "
        "by_hand by_hand_each_pass by_hand_flat_blocking",
        "by_hand_async by_hand_flat by_hand_scattered by_hand_flat_probing",
    ],
)
def test_sums_that_are_reduced_over_ranks(tmp_path, ways):
    """Without its sync, FSDP2 keeps a sum where clearing the optimizer's does not reach it."""
    ways = ways.split()

    result = on_two_ranks(tmp_path, "reduced_sums.py", *ways)

    found = {
        cause.split()[1]: (rule, {name.replace(".module", "") for name in modules})
        for (rule, *modules), cause in alarms(result).items()
    }
    losing = (way for way in ways if way != "fsdp2_no_sync")
    cleared = {f"{way}.{kind}" for way in losing for kind in ("zeroed", "dropped")}
    assert found == {
        "optimizer": ("wrong-gradient", cleared),
        "step": ("wrong-gradient", {f"{way}.uncleared" for way in ways}),
    }
    assert len(result.json["gradients"]) == 2 * 5 * len(ways)
    assert "wrong-gradient" not in result.json["unjudged"]
    assert result.json["numbers_judged"] == 1


def test_an_emptied_sum_that_leaves_no_trace_is_missing_evidence(tmp_path):
    result = on_two_ranks(tmp_path, "reduced_sums.py", "by_hand_gathered")

    assert alarms(result).keys() == {("wrong-gradient", "by_hand_gathered.uncleared")}
    assert "by_hand_gathered.zeroed" in result.gaps
    untraced = {row["module"] for row in result.json["gradients"] if row["last_error"] == 0}
    assert untraced == {f"by_hand_gathered.{kind}" for kind in ("zeroed", "dropped", "moved")}


@pytest.mark.parametrize("words", [(), ("orig",)])
def test_dead_and_orphaned_layers_are_found_in_fsdp1s_shards(tmp_path, words):
    result = on_two_ranks(tmp_path, "flat_shards.py", *words)

    assert alarms(result).keys() == {
        ("dead-gradients", "dead"),
        ("weights-not-updated", "orphaned"),
    }
    assert not result.json["notes"]


def test_a_zero_shard_is_unjudged_without_the_other_ranks(tmp_path):
    """Constructed: the audit says that there is a third rank."""
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    job = ("--", sys.executable, *launcher, JOBS / "flat_shards.py")
    fp4audit("check", "--profiler", "torch", "--save", "two.fp4audit", *job, cwd=tmp_path)
    audit = store.load(tmp_path / "two.fp4audit")
    audit.run.world_size = 3

    result = report_on(audit, tmp_path)

    assert not result.findings("dead-gradients")
    assert "shards of dead," in result.json["unjudged"]["dead-gradients"]
