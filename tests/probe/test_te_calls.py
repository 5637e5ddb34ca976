"""What is recorded of Transformer Engine's GEMMs. Their arguments are imitated."""

import enum
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch

from fp4audit.probe.backends import te_gemms
from fp4audit.probe.core import Probe
from fp4audit.probe.events import MEASURED, Plan, Problem, Site
from fp4audit.probe.instrument import Window
from fp4audit.probe.profilers import Untraced
from fp4audit.probe.record import Record

DType = enum.IntEnum("DType", "kFloat32 kBFloat16")
Storage = type("NVFP4TensorStorage", (SimpleNamespace,), {"__module__": "transformer_engine"})


@pytest.fixture
def written():
    events = []
    yield events
    assert not [event for event in events if isinstance(event, Problem)]


@pytest.fixture
def probe(tmp_path, monkeypatch, written):
    record = Record(plan := Plan(str(tmp_path), "torch"))
    monkeypatch.setattr(record, "write", written.append)
    monkeypatch.setattr("fp4audit.probe.core.make_profiler", lambda _: Untraced())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    probe = Probe(plan, record, [])
    monkeypatch.setattr(probe, "wants", lambda _: True)
    probe.gemms.attach(Window(MEASURED, 5, []), probe.schedule.step)
    return probe


def sites(written):
    return list({event.id: event for event in written if isinstance(event, Site)}.values())


@pytest.mark.parametrize(
    ("asked", "has_row_scales", "recorded"),
    [
        (DType.kBFloat16, False, "bf16"),
        (DType.kFloat32, False, "fp32"),
        (DType.kFloat32, True, None),
    ],
)
def test_an_fp32_product_that_is_yet_to_be_scaled_is_no_layers_output(
    probe, written, asked, has_row_scales, recorded
):
    weight = Storage(_rowwise_data=torch.empty(64, 16))
    quantizer = SimpleNamespace(row_scaled_nvfp4=has_row_scales)
    x = Storage(_rowwise_data=torch.empty(128, 16), _quantizer=quantizer)

    te_gemms._gemm(probe, weight, True, x, False, None, None, asked)(None)

    assert [(site.precision, site.output_type) for site in sites(written)] == [("nvfp4", recorded)]
