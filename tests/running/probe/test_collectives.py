"""Collectives of real jobs on the CPU, between gloo ranks and on torch's fake backend."""

import re
import subprocess
import sys

from support import JOBS, fp4audit, free_port, needs_torch
from traffic import moved, two_ranks

pytestmark = needs_torch
JOB = JOBS / "collectives.py"
WEIGHTS = 2 * 64 * 64


def check(folder, *command):
    options = ("--format", "json", "--profiler", "torch")
    return fp4audit("check", *options, "--", *command, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})


def by_hand(world):
    return {
        ("all_reduce", 32, "gradients"): (2, 4 * WEIGHTS),
        ("all_gather", 16, "other"): (2, 2 * (2048 + 4096) * world),
        ("all_gather", 8, "other"): (1, 5 * world),
        ("reduce_scatter", 16, "gradients"): (1, 2 * 1024 * world),
        ("all_to_all", 32, "expert tokens"): (1, 4 * 1024 * world),
        ("broadcast", 64, "other"): (1, 24),
    }


def test_each_operation_counts_its_whole_tensor_and_no_loss_changes(tmp_path):
    bare = subprocess.run(two_ranks(JOB, "by-hand"), capture_output=True, text=True, timeout=300)

    result = check(tmp_path, *two_ranks(JOB, "by-hand"))

    first = {("send", 32, "pipeline"): (1, 8192), ("recv", 16, "other"): (1, 12000)}
    second = {("recv", 32, "pipeline"): (1, 8192), ("send", 16, "other"): (1, 6000)}
    assert (moved(result), moved(result, 1)) == (by_hand(2) | first, by_hand(2) | second)
    losses = [sorted(re.findall("loss .*", text)) for text in (bare.stdout, result.stderr)]
    assert len(losses[0]) == 24
    assert losses[0] == losses[1]
    # Rank 1 is late for the first reduction.
    waits = [r["exposed_us"] for r in result.json["collectives"] if r["op"] == "all_reduce"]
    assert waits[0] > waits[1] + 50_000


def test_saving_a_checkpoint_is_no_pipeline(tmp_path):
    result = check(tmp_path, *two_ranks(JOB, "saving"))

    assert ("send", 8, "other") in moved(result)
    assert {purpose for *_, purpose in moved(result)} == {"other"}


def test_the_fake_backend_counts_for_the_whole_job(tmp_path):
    result = check(tmp_path, sys.executable, JOB, "fake")

    assert moved(result).items() >= by_hand(8).items()
    assert {row["group_size"] for row in result.json["collectives"]} == {8}


def test_ddps_reducer_and_compiled_code(tmp_path):
    assert moved(check(tmp_path, *two_ranks(JOB, "compiled-ddp"))) == {
        ("all_reduce", 32, "gradients"): (1, 4 * WEIGHTS),
        ("all_reduce", 32, "activations"): (2, 2 * 4 * 32 * 64),
    }


def test_fsdp2_names_the_layers_that_it_serves(tmp_path):
    result = check(tmp_path, *two_ranks(JOB, "fsdp"))

    assert moved(result) == {
        ("all_gather", 16, "weights"): (4, 2 * 2 * WEIGHTS),
        ("reduce_scatter", 32, "gradients"): (2, 4 * WEIGHTS),
    }
    assert all(row["modules"] == ["blocks.0", "blocks.1"] for row in result.json["collectives"])
    assert {g["module"] for g in result.json["gemms"]} == {"blocks.0.linear", "blocks.1.linear"}


BY_DTENSOR = """
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

class Gather(torch.nn.Module):
    def forward(self, shard):
        return shard.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

dist.init_process_group("gloo")
layer = torch.nn.Linear(128, 128, bias=False)
shard = distribute_tensor(layer.weight.detach(), init_device_mesh("cpu", (2,)), [Shard(0)])
layer.weight = torch.nn.Parameter(shard)
torch.nn.utils.parametrize.register_parametrization(layer, "weight", Gather(), unsafe=True)
optimizer = torch.optim.SGD(layer.parameters())
for _ in range(12):
    layer(torch.randn(128, 128)).sum().backward()
    optimizer.step()
"""


def test_a_weight_that_dtensor_gathers_is_no_activation(tmp_path):
    (tmp_path / "job.py").write_text(BY_DTENSOR)
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    options = ("--profiler", "torch", "--format", "json")

    result = fp4audit("check", *options, "--", sys.executable, *launcher, "job.py", cwd=tmp_path)

    assert {row["purpose"] for row in result.json["collectives"]} == {"weights", "gradients"}
