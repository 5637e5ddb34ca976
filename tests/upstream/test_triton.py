"""What the probe reads from the code that Triton compiles for Hopper and Blackwell."""

import pytest
from installed import JOBS, needs
from support import fp4audit

from fp4audit.audit import store
from fp4audit.capture.run_folder import MANIFEST
from fp4audit.probe.events import Instructions
from fp4audit.readers.run_folder import RunFolder

pytestmark = needs("triton")


@pytest.mark.parametrize("capability", [90, 100])
def test_a_kernel_is_known_by_its_code_and_not_its_name(tmp_path, capability):
    options = ("--profiler", "torch", "--no-numerics", "--keep-trace", "--save", "run.fp4audit")

    fp4audit("check", *options, JOBS / "triton_job.py", capability, cwd=tmp_path, env={})

    gemms = store.load(tmp_path / "run.fp4audit").gemms
    assert sorted((gemm.module, gemm.dispatched) for gemm in gemms) == [
        ("in_bfloat16", "bf16"),
        ("in_float16", "fp16"),
        ("in_float32", "fp32"),
        ("in_float8_e4m3fn", "fp8"),
    ]
    (record,) = (x for x in RunFolder(next(tmp_path.rglob(MANIFEST)).parent).records if x.steps)
    assert [x.kernel for x in record.of(Instructions) if not x.precision] == ["_fwd_kernel"]
