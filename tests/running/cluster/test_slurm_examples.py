"""The example scripts, under a real Slurm."""

import shutil
import subprocess

import pytest
from scripts import PYTHON, write
from support import EXAMPLES, JOBS, free_port, needs_torch, real

AUDIT_THEN_TRAIN = EXAMPLES / "ci" / "audit_then_train.sbatch"
SUBMIT = ["sbatch", "--wait", "--output=log"]


def with_replayed_check(folder, slurm, *recordings):
    """An environment whose `fp4audit` needs no GPU, and whose `torchrun` notes its arguments."""
    programs = {
        "fp4audit": f'exec {PYTHON} {JOBS / "replayed_check.py"} "$@"',
        "torchrun": 'printf "%s|" "$@" >"trained-$SLURM_PROCID"',
    }
    for name, line in programs.items():
        write(folder, f"bin/{name}", f"#!/bin/sh\n{line}\n").chmod(0o755)
    write(folder, "train.py", "")
    named = " ".join(str(real(name)) for name in recordings)
    return slurm | {"PATH": f"{folder}/bin:{slurm['PATH']}", "RECORDINGS": named}


@pytest.mark.parametrize(("second", "code"), [("clean_current", 0), ("outside_autocast", 1)])
def test_training_follows_only_a_pass(tmp_path, slurm, second, code):
    environment = with_replayed_check(tmp_path, slurm, "clean_current", second)
    command = [*SUBMIT, "--gpus-per-node=4", AUDIT_THEN_TRAIN, "train.py", "two words"]

    done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=200)

    launches = [path.read_text() for path in tmp_path.glob("trained-*")]
    assert (done.returncode, len(launches)) == (code, 0 if code else 2)
    assert all(each.startswith("--nnodes|2|--nproc-per-node|4|") for each in launches)
    assert all(each.endswith("|train.py|two words|") for each in launches)
    assert len(list(tmp_path.glob("fp4audit-runs/*.html"))) == 1


def test_every_step_runs_in_a_container_that_sees_the_shared_folder(tmp_path, slurm):
    """This Slurm has no pyxis, so a stand-in for `srun` notes its options and takes them out."""
    without_pyxis = f"""#!/bin/bash
for word; do [[ $word = --container-* ]] && options+=("$word") || rest+=("$word"); done
echo "${{options[*]}}" >>containers
exec {shutil.which("srun")} "${{rest[@]}}"
"""
    write(tmp_path, "bin/srun", without_pyxis).chmod(0o755)
    environment = with_replayed_check(tmp_path, slurm, "clean_current", "clean_current")
    environment |= {"IMAGE": "nemo.sqsh", "MOUNTS": "/data:/data"}
    environment |= {"GPUS_PER_NODE": "4", "SBATCH_WAIT": "1"}

    command = [EXAMPLES / "ci" / "rehearse_then_submit.sh", "8", "train.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=200, check=True)

    mounts = f"--container-mounts={tmp_path}:{tmp_path},/data:/data"
    options = f"--container-image=nemo.sqsh {mounts} --container-workdir={tmp_path}"
    assert (tmp_path / "containers").read_text().splitlines() == 3 * [options]


@needs_torch
def test_a_torchrun_on_each_node_gets_one_verdict(tmp_path, slurm):
    command = [*SUBMIT, "--gpus-per-node=1", AUDIT_THEN_TRAIN, JOBS / "ranks.py"]

    done = subprocess.run(
        command, cwd=tmp_path, env=slurm | {"MASTER_PORT": free_port()}, timeout=280
    )

    log = (tmp_path / "log").read_text()
    assert (done.returncode, log.count("INCONCLUSIVE")) == (3, 1), log
    assert "did not report" not in log
    assert len(list(tmp_path.glob("fp4audit-runs/*/*-rank?.fp4audit"))) == 2


@pytest.mark.parametrize(("recording", "code"), [("clean_current", 0), ("outside_autocast", 1)])
def test_a_campaign_is_queued_only_after_its_rehearsal_passes(tmp_path, slurm, recording, code):
    environment = with_replayed_check(tmp_path, slurm, recording)
    environment |= {"GPUS_PER_NODE": "4", "SBATCH_WAIT": "1"}
    command = [EXAMPLES / "ci" / "rehearse_then_submit.sh", "8", "train.py", "two words"]

    done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=200)

    assert (done.returncode, (tmp_path / "rehearsal.html").exists()) == (code, True)
    assert len(list(tmp_path.glob("trained-*"))) == (0 if code else 2)
