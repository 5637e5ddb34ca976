"""Gradients, followed through the real DeepSpeed and Megatron-Core on the CPU."""

import shlex

import pytest
from installed import JOBS, needs
from scripts import CHECK, torchrun
from support import fp4audit


def wrong_gradients(folder, ranks, job, *arguments):
    command = [*shlex.split(torchrun(f"--nproc-per-node {ranks}")), JOBS / job, *arguments]
    result = fp4audit(*CHECK, "--", *command, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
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


@needs("megatron-core")
def test_a_buffer_of_megatrons_that_is_cleared_between_microbatches(tmp_path):
    assert wrong_gradients(tmp_path, 2, "megatron_sums.py") == [["zeroed"]]
