"""Runs the Slurm scripts against stand-ins for Slurm and torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import EXAMPLES, RECORDINGS

STAND_INS = {
    "scontrol": "printf 'node1\\nnode2\\n'",
    "torchrun": 'printf "%s|" "$@" >>launched; echo >>launched',
    # With a recording, a node saves that as its audit. Without, the real `check` runs.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        if [[ $1 == fp4audit && -n $RECORDING ]]; then cp "$RECORDING" "$4"; exit 3; fi
        exec "$@"
    """,
}


def stand_in(folder, scripts):
    for program, script in scripts.items():
        (folder / program).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / program).chmod(0o755)
    return os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.defpath])


@pytest.mark.parametrize("code", [0, 1, 3])
def test_a_campaign_is_queued_only_after_its_rehearsal_passes(tmp_path, code):
    scripts = {"srun": f'echo "$@" >rehearsed; exit {code}', "sbatch": 'printf "%s|" "$@" >queued'}
    command = [EXAMPLES / "ci" / "rehearse_then_submit.sh", "512", "train.py", "two words"]

    done = subprocess.run(command, cwd=tmp_path, env={"PATH": stand_in(tmp_path, scripts)})

    assert done.returncode == code
    assert "fp4audit check --rehearse auto/512" in (tmp_path / "rehearsed").read_text()
    assert (tmp_path / "queued").exists() == (code == 0)
    if code == 0:
        assert (tmp_path / "queued").read_text().startswith("--nodes=64|")
        assert (tmp_path / "queued").read_text().endswith(".sbatch|train.py|two words|")


@pytest.mark.parametrize(
    ("name", "code"), [("clean_current", 0), ("two_ranks", 1), (None, 3)], ids=str
)
def test_slurm_trains_only_after_a_pass(tmp_path, name, code):
    (launched := tmp_path / "launched").touch()
    environment = os.environ | {
        "PATH": stand_in(tmp_path, STAND_INS),
        "RECORDING": str(RECORDINGS / f"{name}.fp4audit") if name else "",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "node[1-2]",
    }
    script = EXAMPLES / "ci" / "audit_then_train.sbatch"

    done = subprocess.run([script, "train.py", "two words"], cwd=tmp_path, env=environment)

    assert done.returncode == code
    training = "node1:29500|--rdzv-id|7|train.py|two words|"
    assert (training in launched.read_text()) == (code == 0)
    assert len(list(tmp_path.glob("fp4audit-runs/7-*.html"))) == 1
