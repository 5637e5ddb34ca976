"""Rehearses real jobs on the CPU: the stand-in peers, the checkpoint guard, and what would hang."""

import json
import py_compile
import re
import subprocess
import sys
from textwrap import dedent

import pytest
from support import JOBS, fp4audit, needs_torch

TORCHRUN = f"{sys.executable} -m torch.distributed.run"
TRAINING = """
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 100):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
"""


def check(folder, *arguments, env=None):
    options = ("--format", "json", "--profiler", "torch", "--save", folder.parent / "run.fp4audit")
    return fp4audit("check", *options, *arguments, cwd=folder, env=env)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))


def contents(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        )
        for path in paths
    }


def what_ranks_got(output):
    return {got["rank"]: got for got in map(json.loads, re.findall(r"GOT (.*)", output))}


@needs_torch
def test_stand_ins_answer_as_real_gloo_ranks_do(folder):
    job = JOBS / "among_peers.py"
    local = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    launch = [*f"{TORCHRUN} --nproc-per-node 2 {local}".split(), job]
    real = what_ranks_got(subprocess.check_output(launch, text=True, timeout=200))

    result = check(folder, "--rehearse", "1/2", job)

    # Rank 1 needs rank 0's objects, so that one runs too, but is not judged.
    rehearsed = what_ranks_got(result.stderr)
    assert [rank["rank"] for rank in result.json["ranks"]] == [1]
    assert "Not everything was observed" not in result.gaps
    assert real.keys() == rehearsed.keys() == {0, 1}
    for rank, got in real.items():
        assert rehearsed[rank]["same"] == got["same"]
        for name, size in got["sizes"].items():
            assert 0.4 < rehearsed[rank]["sizes"][name] / size < 2.5, name


@pytest.mark.parametrize("has_bytecode", [False, True])
def test_turns_share_bytecode_only_where_torch_has_none(folder, has_bytecode):
    job = """
        import importlib.util, os
        print("COMPILED", os.path.exists(importlib.util.find_spec("model").cached))
        import model
    """
    write(folder, {"train.py": job, "model.py": "", "torch/__init__.py": "# Constructed."})
    if has_bytecode:
        py_compile.compile(folder / "torch/__init__.py")
    before = set(folder.rglob("*"))
    env = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": str(folder)}

    result = check(folder, "--rehearse", "0,1/2", "train.py", env=env)

    assert re.findall(r"^COMPILED (\w+)", result.stderr, re.M) == ["False", str(not has_bytecode)]
    assert set(folder.rglob("*")) == before


@needs_torch
def test_auto_follows_the_pipeline_under_a_wrapper_that_asks_for_many_nodes(folder):
    nodes = "--nnodes 32 --nproc-per-node 8 --node-rank ${RANK:-5} --master-addr 127.0.0.1"
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, tokens = dist.get_rank(), torch.full((2, 512), -1)
        dist.broadcast(tokens, 255)
        torch.nn.Embedding(2, 4)(tokens)
        received = torch.full((2**19,), torch.nan)
        dist.recv(received, 0) if rank else dist.send(torch.ones(2**19), 128)
        print("SAW", rank, os.environ["LOCAL_WORLD_SIZE"], bool(received.isfinite().all()))
    """
    write(folder, {"train.py": dedent(script) + dedent(TRAINING)})
    write(folder, {"launch.sh": f"{TORCHRUN} {nodes} train.py; echo went on"})

    result = check(folder, "--rehearse", "auto/256", "--", "bash", "launch.sh")

    assert re.findall("SAW (.*)", result.stderr) == ["0 8 False", "128 8 True"]
    assert [rank["steps"] for rank in result.json["ranks"]] == [5, 5]
    assert result.json["rehearsal"]["unrehearsed_stages"] == []
    assert "did not report" not in result.gaps
    assert "went on" not in result.stderr


@needs_torch
def test_no_checkpoint_is_left_replaced_or_deleted(folder, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder / "scratch"))
    others = (
        "out/model out/stats .cache/run/weights scratch/weights kept/000.pt current/model wiped/a"
    )
    write(folder, dict.fromkeys(others.split(), "earlier"))
    earlier = "stale/a checkpoint-0/model weights resume_from old.bin previous ../model ../final"
    write(folder / "out", dict.fromkeys([*earlier.split(), "../last.ckpt"], "earlier"))
    (folder / "latest").symlink_to("out/checkpoint-0")
    before = contents(folder)

    result = check(folder, "--rehearse", "0/2", JOBS / "saving.py")

    assert contents(folder) == before
    assert result.json["ranks"][0]["steps"] == 5
    assert any("tried to save a distributed checkpoint" in note for note in result.json["notes"])


@needs_torch
def test_a_job_on_the_fake_backend_is_a_rehearsal_and_its_frameworks_save_nothing(folder):
    """The frameworks' modules are constructed: they have only the names of the real ones."""
    spoil = "print('SAVED')"
    files = {
        "megatron/training/checkpointing.py": f"def save_checkpoint(step): {spoil}",
        "torchtitan/components/checkpoint.py": f"""
            class CheckpointManager:
                def _should_save(self, step): return True
                def save(self, step): self._should_save(step) and {spoil}
        """,
        "megatron/core/transformer/moe/token_dispatcher.py": """
            import torch
            def count(own):
                every = own.new_empty(4, 8)
                torch.distributed.all_gather_into_tensor(every, own)
                return every
        """,
        "train.py": f"""
    import torch
    from megatron.core.transformer.moe.token_dispatcher import count
    from megatron.training.checkpointing import save_checkpoint
    from torchtitan.components.checkpoint import CheckpointManager
    torch.distributed.init_process_group("fake", rank=3, world_size=4)
    print("TOKENS", count(torch.tensor([90, 4, 3, 2, 1, 0, 0, 0]))[:, 6:].sum().item())
    {TRAINING}
        save_checkpoint(step), CheckpointManager().save(step), torch.save(model, "model.pt")
    """,
    }
    write(folder, files)
    before = contents(folder)

    result = check(folder, "train.py")

    assert [rank["rank"] for rank in result.json["rehearsal"]["ranks"]] == [3]
    assert "did not report" not in result.gaps
    assert "rehearsal" in result.json["unjudged"]["dead-gradients"]
    assert "TOKENS 100" in result.stderr  # its experts get as many as it sends, not none
    assert "SAVED" not in result.stderr
    assert contents(folder) == before


@needs_torch
def test_weights_that_peers_would_update_keep_their_size(folder):
    script = """
        import copy, torch, torch.distributed as dist
        from torch.distributed.optim import ZeroRedundancyOptimizer
        early = torch.nn.Linear(64, 64)
        dist.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), early, copy.deepcopy(early))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        for step in range(100):
            model(torch.randn(4, 64)).sum().backward()
            optimizer.step()
            optimizer.consolidate_state_dict()
            torch.save(optimizer.state_dict(), "optimizer.pt")
            print("LARGEST", max(each.abs().max().item() for each in model.parameters()))
    """
    write(folder, {"train.py": script})

    result = check(folder, "--rehearse", "0/4", "train.py")

    assert result.json["ranks"][0]["steps"] == 5
    assert max(map(float, re.findall("LARGEST (.*)", result.stderr))) < 0.2


FLEX = {"num_experts": 8, "moe_token_dispatcher_type": "flex", "fp4": "e2m1"}
PLAIN = {"moe_token_dispatcher_type": "alltoall"}
LAYERS = FLEX | {"cuda_graph_impl": "transformer_engine"}
ROUTERS = LAYERS | {"cuda_graph_modules": "full", "cuda_graph_scope": ["attn", "moe_preprocess"]}
NO_GRAPHS = PLAIN | {"cuda_graph_impl": "none"}
# A job's settings, and those that a rehearsal changes.
TRANSPORTS = [
    ({"tp_comm_overlap": True, "gtp_remat_nccl_ub": None}, {"tp_comm_overlap": False}),
    (FLEX | {"cuda_graph_impl": "none", "cuda_graph_modules": "full"}, PLAIN),
    (FLEX | {"moe_combine_bwd_dtype": "nvfp4"}, PLAIN | {"moe_combine_bwd_dtype": "bf16"}),
    (FLEX | {"enable_cuda_graph": True}, PLAIN | {"enable_cuda_graph": False}),
    (LAYERS, NO_GRAPHS),
    (LAYERS | {"cuda_graph_scope": "attn,full_iteration"}, NO_GRAPHS | {"cuda_graph_scope": []}),
    (LAYERS | {"moe_pad_expert_input_to_capacity": True}, PLAIN),
    (ROUTERS, PLAIN),
    (
        ROUTERS | {"moe_expert_capacity_factor": 1.0},
        NO_GRAPHS | {"cuda_graph_modules": [], "cuda_graph_scope": []},
    ),
    (LAYERS | {"num_experts": None}, {}),
    (LAYERS | PLAIN, {}),
    (LAYERS | {"moe_megakernel_backend": "mok"}, {}),
    (LAYERS | {"moe_virtual_expert_load_balance": True}, {}),
]


@pytest.mark.parametrize("rehearsal", [("--rehearse", "0/8"), ()], ids=["rehearsal", "real"])
def test_only_a_rehearsal_replaces_transports_and_it_names_each_change(folder, rehearsal):
    """Megatron's module is constructed. tests/upstream has the real one."""
    script = f"""
        import argparse, json
        from megatron.training.arguments import validate_args
        for settings in {[settings for settings, _ in TRANSPORTS]}:
            print("VALIDATED", json.dumps(validate_args(argparse.Namespace(**settings), {{}})))
    """
    arguments = "def validate_args(args, defaults): return vars(args)"
    write(folder, {"train.py": script, "megatron/training/arguments.py": arguments})

    result = check(folder, *rehearsal, "train.py")

    seen = list(map(json.loads, re.findall("^VALIDATED (.*)", result.stderr, re.M)))
    assert seen == [own | changes if rehearsal else own for own, changes in TRANSPORTS]
    named = re.findall(r"Rehearsed without .*? \((.*?)\)\. Unproved", str(result.json["notes"]))
    made = {frozenset(f"{k}={v}" for k, v in changes.items()) for _, changes in TRANSPORTS}
    assert {frozenset(each.split(", ")) for each in named} == (
        made - {frozenset()} if rehearsal else set()
    )


TORCH = "import torch, torch.distributed as dist; "


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import deep_ep, megatron.core; deep_ep.Buffer()", "DeepEP.*dispatcher_type to alltoall"),
        (
            "import deep_ep, megatron.core, megatron.bridge; deep_ep.ElasticBuffer()",
            "DeepEP[^-]*moe_token_dispatcher_type to alltoall",
        ),
        (
            "from megatron.core.transformer.moe.megakernel import *; build_megakernel_backend()",
            "megakernel for experts.*unset Megatron's moe_megakernel_backend",
        ),
        ("import dist_moe, torchtitan; dist_moe.create_context()", "Dist-MoE.*DistMoeTransform"),
        ("import os, time\nwhile not os.path.exists('ready'): time.sleep(0.1)", "idle.*rank 0 too"),
        ("open('index.npy')", "No such file.*rehearse rank 0 too"),
        pytest.param(
            TORCH + "dist.TCPStore('127.0.0.1', 1, 8, False).get('address')",
            "waits for another rank to set a key",
            marks=needs_torch,
        ),
        pytest.param(
            TORCH + "dist.init_process_group('gloo', rank=0, world_size=2)",
            "makes itself rank 0 of 2, not 1 of 8",
            marks=needs_torch,
        ),
        pytest.param(
            "import torch" + dedent(TRAINING), "without a process group", marks=needs_torch
        ),
    ],
    ids=[
        "transport",
        "Bridge",
        "megakernel",
        "Dist-MoE",
        "polling",
        "file",
        "store",
        "own rank",
        "not distributed",
    ],
)
def test_what_cannot_be_rehearsed_is_named_and_ends_the_rehearsal(folder, script, message):
    buffers = "".join(f"class {x}Buffer:\n def __init__(self): ...\n" for x in ("", "Elastic"))
    write(folder, {"train.py": script, "deep_ep.py": buffers, "dist_moe.py": "create_context = id"})
    write(folder, dict.fromkeys(("megatron/bridge.py", "torchtitan.py"), ""))
    write(folder, {"megatron/core/transformer/moe/megakernel.py": "build_megakernel_backend = id"})
    ranks = "1/8" if "process group" in message else "1,2/8"

    result = check(folder, "--timeout", "200", "--rehearse", ranks, "train.py")

    assert result.code == 3
    assert re.search(message, result.gaps)
    assert "rehearsing rank 2" not in result.stderr
    assert (
        "in a rehearsal of rank 1 of 8" in fp4audit("report", folder.parent / "run.fp4audit").text
    )


@pytest.mark.parametrize("text", ["8", "8/8", "3-1/8", "auto/0", "-1/8", "0,auto/8", "", "0/8/2"])
def test_a_mistyped_rehearsal_starts_nothing(folder, text):
    write(folder, {"train.py": "print('STARTED')"})

    result = check(folder, f"--rehearse={text}", "train.py")

    assert result.code == 2
    assert f"--rehearse {text}:" in result.stderr
    assert "STARTED" not in result.stderr
