"""The sampler, on a constructed NVML with three GPUs, of which the first is refused."""

import os
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from fp4audit.capture import nvml
from fp4audit.capture.processes import wait_until
from fp4audit.capture.progress import Progress
from fp4audit.probe.events import Process
from fp4audit.probe.plan import Plan


def refuse(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def library(monkeypatch):
    constructed = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        NVML_CLOCK_SM=pynvml.NVML_CLOCK_SM,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580",
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda n: n or refuse(pynvml.NVML_ERROR_NO_PERMISSION),
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}",
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=7),
        nvmlDeviceGetPowerUsage=lambda handle: 300_000,
        nvmlDeviceGetClockInfo=lambda handle, clock: 1980,
    )
    monkeypatch.setattr(nvml, "pynvml", constructed)
    return constructed


def first_reading():
    with nvml.Sampler({"1"}) as sampler:
        assert wait_until(lambda: bool(sampler.readings), 30)
    return sampler.readings[0]


def test_only_the_gpus_that_the_probe_reports_are_read(library, tmp_path):
    progress = Progress(Plan(str(tmp_path), "torch"), print)

    with nvml.Sampler(progress.gpus) as sampler:
        (tmp_path / "7.jsonl").write_text(Process(0, 1, gpu_uuid="2").encode())
        progress.update()
        assert wait_until(lambda: len(sampler.readings) > 1, 30)

    assert sampler.problem is None
    assert {(r.gpu_uuid, r.device_bytes, r.sm_mhz, r.watts) for r in sampler.readings} == {
        ("2", 7, 1980, 300)
    }


def test_no_gpu_that_may_be_used_is_a_problem(library):
    library.nvmlDeviceGetCount = lambda: 1

    with nvml.Sampler({"0"}) as sampler:
        assert "no device" in sampler.problem


@pytest.mark.parametrize("works", ["Event", "Throttle"])
@pytest.mark.parametrize("is_in_bindings", [True, False])
def test_throttling_is_read_by_either_name(library, works, is_in_bindings):
    names = {word: f"nvmlDeviceGetCurrentClocks{word}Reasons" for word in ("Event", "Throttle")}
    for name in names.values() if is_in_bindings else ():
        setattr(library, name, lambda handle: refuse(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND))
    setattr(library, names[works], lambda handle: 0x4)

    assert first_reading().throttled == "power cap"


def test_the_jobs_processes_are_told_from_others(library):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pids = (child.pid, os.getppid(), 1 << 30)
        processes = [SimpleNamespace(pid=pid, usedGpuMemory=1) for pid in pids]
        library.nvmlDeviceGetComputeRunningProcesses = lambda handle: processes

        assert first_reading().own_pids == [child.pid]
