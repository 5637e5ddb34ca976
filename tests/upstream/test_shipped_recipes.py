"""Rehearsals of jobs whose transports need real peers, through the frameworks' own validation."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from installed import JOBS, needs
from support import fp4audit

EXPERTS = """
    --num-layers 2 --hidden-size 128 --num-attention-heads 2 --seq-length 512 --micro-batch-size 1
    --max-position-embeddings 512 --bf16 --disable-bias-linear --swiglu --use-cpu-initialization
    --no-gradient-accumulation-fusion --no-check-for-nan-in-loss-and-grad
    --fp8-format e4m3 --fp8-recipe mxfp8 --cuda-graph-impl full_iteration --use-nccl-ub
    --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap
    --num-experts 16 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
    --moe-grouped-gemm --use-transformer-engine-op-fuser --moe-token-dispatcher-type flex
    --moe-flex-dispatcher-backend ncclep --moe-expert-rank-capacity-factor 1.5 --moe-paged-stash
    --moe-dispatch-fwd-dtype mxfp8
"""


def check(folder, *arguments):
    folder.mkdir(exist_ok=True)
    options = ("--profiler", "torch", "--format", "json", "--no-numerics", "--steps", "1")
    return fp4audit("check", *options, *arguments, cwd=folder, env={})


def printed(result, label):
    return json.loads(re.search(f"^{label} (.*)", result.stderr, re.M)[1])


def replaced(result):
    return [note for note in result.json["notes"] if note.startswith("Rehearsed without")]


def needing_peers(settings):
    switches = r"\.(tp_comm_overlap|\w*nccl_ub|moe_megakernel_backend|symmetric_ar_type)$"
    found = {
        name
        for name, value in settings.items()
        if re.search(switches, name) and value not in ("False", "None")
    }
    # Bridge has copied its request to the model, if it applies.
    found.discard("comm_overlap.tp_comm_overlap")
    return found | {name for name, value in settings.items() if value == "flex"}


@needs("megatron-bridge", "0.8")
def test_bridges_performance_recipes(tmp_path):
    job = JOBS / "bridge_recipes.py"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(check, tmp_path / "real", job)
        rehearsal, real = check(tmp_path / "alone", "--rehearse", "0/256", job), running.result()

    shipped, rehearsed = printed(real, "RECIPES"), printed(rehearsal, "RECIPES")
    assert len(shipped) == 52 and not replaced(real)
    assert sum(bool(needing_peers(settings)) for settings in shipped.values()) == 40
    # Bridge rejects these as they are shipped, for a check of NaNs beside a graph.
    rejected = {name for name in shipped if "error" in shipped[name]}
    assert rejected == {f"llama31_8b_pretrain_{n}gpu_gb200_nvfp4_config" for n in (8, 72)}
    assert rejected == {name for name in rehearsed if "error" in rehearsed[name]}
    told = [set(re.findall(r"(\w+)=", note)) for note in replaced(rehearsal)]
    for name in shipped.keys() - rejected:
        before, after = shipped[name], rehearsed[name]
        changed = {key.rpartition(".")[2] for key in before if before[key] != after[key]}
        assert not needing_peers(after), name
        assert bool(changed) == bool(needing_peers(before)), name
        assert not changed or any(changed <= each for each in told), (name, changed)
        assert not re.search("fp[48]|bf16|recipe|op_fuser|_size", str(changed)), name
        # All-to-all cannot be captured, but the graphs around it stay.
        is_whole = before["model.cuda_graph_impl"] == "full_iteration"
        has_experts = before["model.num_moe_experts"] != "None"
        assert ("cuda_graph_impl" in changed) == (is_whole and has_experts), name

    assert "LOADED (0, 0)" in rehearsal.stderr and "in _load_checkpoint_from_path" in real.stderr
    assert "Bridge's checkpoint load was skipped" in str(rehearsal.json["notes"])


@needs("megatron-core", "0.21")
def test_megatrons_experts_train_over_all_to_all(tmp_path):
    result = check(tmp_path, "--rehearse", "0/64", JOBS / "megatron_experts.py", *EXPERTS.split())

    config = printed(result, "CONFIG")
    assert (config["fp8"], config["fp8_recipe"]) == ("e4m3", "mxfp8")
    assert config["use_transformer_engine_op_fuser"] and not config["tp_comm_overlap"]
    assert result.json["ranks"][0]["steps"] == 1 and "crashed" not in result.gaps
    assert {
        row["group_size"] for row in result.json["collectives"] if row["op"] == "all_to_all"
    } == {8}
    (note,) = replaced(result)
    assert re.search(
        "userbuffers.*registered buffers.*NCCL EP.*CUDA graphs.*moe_dispatch_fwd_dtype=bf16"
        ".*Unproved: overlapped GEMMs.*the bytes of expert traffic",
        note,
    )
