"""Gradients, followed through the real DeepSpeed and Megatron-Core on the CPU."""

import shlex

import pytest
from installed import JOBS, needs
from scripts import CHECK, torchrun
from support import fp4audit


def check(folder, ranks, job, *arguments):
    command = [*shlex.split(torchrun(f"--nproc-per-node {ranks}")), JOBS / job, *arguments]
    return fp4audit(*CHECK, "--", *command, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})


def wrong_gradients(folder, ranks, job, *arguments):
    result = check(folder, ranks, job, *arguments)
    assert [row["calls"] for row in result.json["gradients"]] == 3 * ranks * [3]
    return [each["modules"] for each in result.findings("wrong-gradient")]


@needs("deepspeed")
@pytest.mark.parametrize("stage", ["2", "3"])
def test_deepspeeds_partitions_hold_the_sum_of_the_passes(tmp_path, stage):
    assert wrong_gradients(tmp_path, 1, "deepspeed_sums.py", stage) == [["spoiled"]]


@needs("deepspeed")
@pytest.mark.parametrize(("stage", "loses"), [("1", True), ("2", False), ("3", True)])
def test_zero_grad_between_deepspeeds_microbatches(tmp_path, stage, loses):
    """ZeRO 2 has put the sum out of its reach by then, and trains as without it."""
    found = wrong_gradients(tmp_path, 2, "deepspeed_faults.py", stage, "cleared")

    assert found == ([["first", "middle", "last"]] if loses else [])


@needs("deepspeed")
@pytest.mark.parametrize("job", ["1", "2 offload", "3"])
def test_dead_and_orphaned_layers_are_found_in_zeros_shards(tmp_path, job):
    """One rank's shard of the masked layer is zero, and so are all of the resting one's."""
    layers = ("dead", "orphaned", "masked", "resting")

    result = check(tmp_path, 2, "deepspeed_faults.py", *job.split(), *layers)

    assert [each["modules"] for each in result.findings("dead-gradients")] == [["dead"]]
    assert [each["modules"] for each in result.findings("weights-not-updated")] == [["orphaned"]]


@needs("deepspeed")
@pytest.mark.parametrize(
    "job", ["2 warming", "3 unpaced offload", "0 overflowing", "2 overflowing"]
)
def test_weights_that_rightly_stay_as_they_are_under_deepspeed(tmp_path, job):
    result = check(tmp_path, 2, "deepspeed_faults.py", *job.split())

    assert {each["rule"] for each in result.json["findings"]} <= {"missing-evidence"}
    assert not result.json["unjudged"].keys() & {"dead-gradients", "weights-not-updated"}


@needs("megatron-core")
def test_a_buffer_of_megatrons_that_is_cleared_between_microbatches(tmp_path):
    assert wrong_gradients(tmp_path, 2, "megatron_sums.py") == [["zeroed"]]
