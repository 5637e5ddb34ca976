import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.fixture(scope="session")
def slurm():
    """The environment in which Slurm's commands reach a private cluster."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root and Slurm")
    command = [ROOT / "tests" / "slurm", "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        settings = cluster.stdout.readline().decode().strip()
        assert settings, "Slurm did not start"
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        own = {"SLURM_CONF": settings, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        yield os.environ | own
        subprocess.run(["scancel", "--user=root"], env=os.environ | own, check=True)
