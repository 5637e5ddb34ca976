"""A step under the real DeepSpeed is one update of the model."""

import shlex

import pytest
from installed import JOBS, needs
from scripts import CHECK, torchrun
from support import fp4audit

from fp4audit.audit import store


@needs("deepspeed")
@pytest.mark.parametrize("job", ["0", "1", "2", "3", "2 fp16"])
def test_a_step_holds_its_microbatches_however_many_groups_there_are(tmp_path, job):
    command = [*shlex.split(torchrun()), JOBS / "deepspeed_job.py", *job.split()]
    options = ("--save", "run.fp4audit")

    fp4audit(*CHECK, *options, "--", *command, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})

    audit = store.load(tmp_path / "run.fp4audit")
    assert [s.backward_passes for s in audit.steps if s.phase == "measured"] == 5 * [2]
    assert all(step.loss for step in audit.steps)
    assert {gemm.calls for gemm in audit.gemms} == {10}
