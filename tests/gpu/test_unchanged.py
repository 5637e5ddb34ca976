"""Observing a job does not change what it runs."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import fp4audit

from fp4audit.audit import store
from fp4audit.readers import nsys_sqlite

JOB = Path(__file__).with_name("seeded_job.py")
NSYS = "nsys profile -t cuda -s none --cpuctxsw=none --cuda-graph-trace=node --export=sqlite"
NSYS += " --capture-range=cudaProfilerApi --capture-range-end=stop --wait=primary -o bare"


def start(command, folder, cache):
    # A shared compile cache would hide a change in what is compiled.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / cache)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, **pipes)


@pytest.mark.parametrize("style", ["eager", "compiled-block", "compiled-model", "graphed"])
def test_same_kernels_and_losses(style, tmp_path):
    check = [sys.executable, "-m", "fp4audit", "check", "--save", "observed.fp4audit"]
    jobs = [
        start([*NSYS.split(), sys.executable, JOB, style], tmp_path, "bare-cache"),
        start([*check, JOB, style], tmp_path, "observed-cache"),
    ]
    outputs = [job.communicate(timeout=300)[0] for job in jobs]

    bare_losses, observed_losses = (re.findall(r"loss (0x\S+)", output) for output in outputs)
    assert len(bare_losses) == 12, outputs[0]
    assert observed_losses == bare_losses, outputs[1]
    trace = nsys_sqlite.read(tmp_path / "bare.sqlite")
    bare = Counter(trace.kernel_names[name] for name in trace.kernels.name)
    audit = store.load(tmp_path / "observed.fp4audit")
    observed = Counter()
    for kernel in audit.kernels:
        observed[kernel.name] += kernel.calls
    assert (observed - bare, bare - observed) == ({}, {})
    assert any(name.startswith("triton_") for name in observed) == ("compiled" in style)
    assert not audit.gaps
    assert {gemm.module for gemm in audit.gemms} == {"mlp.fc1", "mlp.fc2", "plain.0", "last"}
    judged = {row.module for row in audit.numerics if not row.unjudged}
    assert judged == {"mlp.fc1", "mlp.fc2", "last"}


def test_the_job_goes_on_where_memory_is_short(tmp_path):
    options = ("--no-reference", "--format", "json")

    result = fp4audit("check", *options, JOB, "short-of-memory", cwd=tmp_path)

    assert result.stderr.count("loss 0x") == 12
    assert len(result.json["gaps"]) == 1 and "too little GPU memory" in result.gaps
    assert "too little GPU memory" in result.json["unjudged"]["wrong-result"]
