"""The launcher and the probe, driven with real jobs on the CPU."""

import re
import subprocess
import sys

import pytest
from support import FP4AUDIT, JOBS, fp4audit, free_port, needs_torch

from fp4audit.audit import store
from fp4audit.policy.exemptions import HEAD, PRODUCT, ROUTER

pytestmark = needs_torch
CHECK = ("check", "--format", "json", "--save", "run.fp4audit")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "API_TOKEN": "canary-in-env",
        "NVTE_FP8_DPA_BWD": "0",
    }
    arguments = (JOBS / "zoo.py", "--hub-token", "canary-in-argv", "--key=canary-too")
    result = fp4audit(*CHECK, "--expect", "fp8", *arguments, cwd=folder, env=environment)
    return result, folder / "run.fp4audit"


def test_every_gemm_gets_its_module_pass_and_shape(zoo):
    seen = {
        (g["module"], g["pass"]): (g["m"], g["k"], g["n"], g["calls"]) for g in zoo[0].json["gemms"]
    }
    features = {f"blocks.{block}.0": (64, 256) for block in range(4)}
    features |= {f"blocks.{block}.2": (256, 64) for block in range(4)}
    features |= dict.fromkeys(
        ("raw.w1", "raw.w2", "raw.experts", "fused.64x64", "fused.normed"), (64, 64)
    )
    features |= {"router": (64, 4), "embed": (64, 256)}

    for module, (k, n) in features.items():
        assert seen[module, "fprop"] == (256, k, n, 5), module
        assert seen[module, "dgrad"] == (256, n, k, 5), module
        assert seen[module, "wgrad"] == (k, 256, n, 5), module
    assert {module for module, _ in seen} == {*features, "matmul"}
    recomputed = {module for module, pass_ in seen if pass_ == "recompute"}
    assert (
        {"blocks.1.0", "blocks.1.2", "blocks.2.0"}
        <= recomputed
        <= {f"blocks.{b}.{i}" for b in "12" for i in "02"}
    )


def test_exemptions_go_by_structure(zoo):
    exempt = {gemm["module"]: gemm["exempt"] for gemm in zoo[0].json["gemms"] if gemm["exempt"]}

    # The blocks are as wide as the vocabulary, and the tied head has no name of its own.
    assert exempt == {"embed": HEAD, "router": ROUTER, "matmul": PRODUCT}


def test_gemms_carry_the_users_line(zoo):
    source = next(g["source"] for g in zoo[0].json["gemms"] if g["module"] == "blocks.0.0")
    name, line = source.split(":")

    assert "self.blocks[0]" in (JOBS / name).read_text().splitlines()[int(line) - 1]


def test_losses_are_those_of_the_bare_script(zoo):
    bare = subprocess.run([sys.executable, JOBS / "zoo.py"], capture_output=True, text=True)
    losses = re.findall(r"loss (\S+)", bare.stdout)

    assert len(losses) == 12
    assert re.findall(r"loss (0x\S+)", zoo[0].stderr) == losses
    assert [step.loss for step in store.load(zoo[1]).steps] == list(map(float.fromhex, losses))


def test_the_audit_can_be_shared(zoo):
    result, path = zoo

    assert b"canary" not in path.read_bytes()
    assert str(JOBS).encode() not in path.read_bytes()
    assert result.json["run"]["settings"] == {"NVTE_FP8_DPA_BWD": "0"}


@pytest.mark.parametrize(
    ("style", "options", "microbatches"),
    [
        ("several", (), 2),
        ("nested", (), 2),
        ("closure", (), 2),
        ("late", (), 2),
        ("evaluating", (), 2),
        ("marked", (), 2),
        ("none", (), 1),
        ("function", ("--step-on", "__main__:by_hand"), 2),
    ],
)
def test_step_boundaries(tmp_path, style, options, microbatches):
    result = fp4audit(*CHECK, *options, JOBS / "loops.py", style, cwd=tmp_path)

    assert "observed" not in result.gaps
    assert {gemm["calls"] for gemm in result.json["gemms"]} == {5 * microbatches}
    assert {gemm["module"] for gemm in result.json["gemms"]} == {"0", "1"}


def test_a_hook_that_cannot_attach_is_reported(tmp_path):
    result = fp4audit(*CHECK, "--step-on", "__main__:absent", JOBS / "zoo.py", cwd=tmp_path)

    assert "cannot observe __main__:absent" in result.gaps


def test_a_weight_that_no_gemm_uses_is_recorded(tmp_path):
    fp4audit(*CHECK, JOBS / "bypass.py", cwd=tmp_path)

    assert [each.module for each in store.load(tmp_path / "run.fp4audit").unused_weights] == [
        "bypass"
    ]


def test_the_users_sitecustomize_runs_and_nothing_is_imported_early(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    code = "import sys, sitecustomize; print('seen', sitecustomize.MINE, 'torch' in sys.modules)"

    result = fp4audit(
        *CHECK, "--", sys.executable, "-c", code, cwd=tmp_path, env={"PYTHONPATH": "."}
    )

    assert "seen True False" in result.stderr


def test_torchrun_in_a_shell_wrapper(tmp_path):
    launch = (*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", "2", JOBS / "ranks.py")
    wrapper = ("sh", "-c", '"$@"; echo went on', "wrapper")

    result = fp4audit(*CHECK, "--", *wrapper, *launch, cwd=tmp_path)

    assert [(rank["rank"], rank["steps"]) for rank in result.json["ranks"]] == [(0, 5), (1, 5)]
    assert {(g["rank"], g["module"]) for g in result.json["gemms"]} == {(0, "0"), (1, "0")}
    assert len(result.json["gaps"]) == 1
    assert "went on" not in result.stderr.splitlines()


def test_two_nodes_merge_offline(tmp_path):
    launch = (*TORCHRUN, "--master-port", free_port(), "--nnodes", "2")
    check = (*FP4AUDIT, "check", "--save", "audits/", "--", *launch)
    nodes = [
        subprocess.Popen([*check, "--node-rank", rank, JOBS / "ranks.py"], cwd=tmp_path)
        for rank in "01"
    ]
    assert [node.wait(timeout=200) for node in nodes] == [3, 3]
    first, _ = sorted((tmp_path / "audits").glob("*.fp4audit"))

    merged = fp4audit("report", "--format", "json", tmp_path / "audits")

    assert [rank["rank"] for rank in merged.json["ranks"]] == [0, 1]
    assert "did not report" not in merged.gaps
    assert "1 rank of 2 did not report: 1" in fp4audit("report", "--format", "json", first).gaps
