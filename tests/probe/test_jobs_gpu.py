"""A rank's GPU is the one that it multiplies on. The GPUs and their tensors are imitated."""

import atexit
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")


import torch

from fp4audit.probe.backends import aten
from fp4audit.probe.core import Probe
from fp4audit.probe.events import UNTRACED, Problem, Process
from fp4audit.probe.instrument import Window
from fp4audit.probe.instruments.gemms import Call
from fp4audit.probe.instruments.process import JobsGpu
from fp4audit.probe.plan import Plan
from fp4audit.probe.record import Record


class Cuda:
    """A `torch.cuda` whose current device is 0, and that notes where it is used."""

    def __init__(self):
        self.current, self.used = 0, set()

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return False

    def current_device(self):
        return self.current

    @contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def get_device_properties(self, index):
        return SimpleNamespace(name="H100", uuid=f"gpu{index}", major=9, minor=0, total_memory=9)

    def max_memory_allocated(self):
        return 1000 + self.current

    def synchronize(self):
        self.used.add(("synchronize", self.current))

    def Event(self, enable_timing):
        def record():
            self.used.add(("event", self.current))

        return SimpleNamespace(record=record, query=lambda: True, elapsed_time=lambda end: 1.0)


def multiply(probe, where):
    if where == "te":
        probe.wants(Call("te", 16, 16, 16, "fp8", "e4m3 x e4m3"))
        return
    operand = SimpleNamespace(shape=(16, 16), dtype=torch.bfloat16, device=torch.device(where))
    operand.is_cuda, operand.dim, operand.stride = where != "cpu", lambda: 2, lambda _: 1
    aten._open(probe, "mm", operand, operand, ())


@pytest.mark.parametrize(
    ("gemms", "gpu"),
    [
        (["cuda:3"], 3),
        (["cuda:0"], 0),
        (["cpu", "cuda:3", "cpu"], 3),
        (["cuda:0", "cuda:3"], 3),  # a library tried a matmul before the model was moved
        (["cuda:3", "te"], 0),
    ],
)
def test_facts_and_times_are_of_the_gpu_that_multiplies(tmp_path, monkeypatch, gemms, gpu):
    record, written = Record(Plan(str(tmp_path), "torch")), []
    probe = Probe(Plan(str(tmp_path), "torch"), record, [])
    monkeypatch.setattr(torch, "cuda", cuda := Cuda())
    monkeypatch.setattr(record, "write", written.append)
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    monkeypatch.setattr(aten, "place", lambda *_: None)
    monkeypatch.setattr(JobsGpu, "index", None)
    for moment in ("on_first_gemm", "on_first_step"):
        monkeypatch.setattr(probe.profiler, moment, lambda: None)
    probe.schedule.run(iter([Window(UNTRACED, 2, [probe.facts, probe.clock])] * 2))

    for _ in range(2):
        for where in gemms:
            multiply(probe, where)
        probe.schedule.end_step()

    last = [event for event in written if isinstance(event, Process)][-1]
    assert (last.gpu_uuid, last.allocator_peak_bytes) == (f"gpu{gpu}", 1000 + gpu)
    assert (cuda.used, cuda.current) == ({("event", gpu), ("synchronize", gpu)}, 0)
    assert not [event for event in written if isinstance(event, Problem)]


def test_a_step_between_looks_neither_waits_for_the_gpu_nor_is_recorded(tmp_path, monkeypatch):
    record, written = Record(Plan(str(tmp_path), "torch", every=9)), []
    schedule = Probe(Plan(str(tmp_path), "torch", every=9), record, []).schedule
    schedule.run(iter([Window(UNTRACED, 1, [])] * 4), is_endless=True)
    schedule.begin()
    monkeypatch.setattr(torch, "cuda", cuda := Cuda())
    monkeypatch.setattr(record, "write", written.append)

    for _ in range(3):
        schedule.before_update()
        schedule.end_step()

    assert (schedule.count, cuda.used, written) == (3, set(), [])
