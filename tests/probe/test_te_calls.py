"""What is recorded of Transformer Engine's GEMMs. Their arguments are imitated."""

import enum
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch

from fp4audit.probe.backends import te_gemms, te_grouped_mlp
from fp4audit.probe.core import Probe
from fp4audit.probe.events import MEASURED, Attention, Problem, Site
from fp4audit.probe.instrument import Window
from fp4audit.probe.plan import Plan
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


def test_attention_is_recorded_again_for_a_later_look(probe, written):
    for _ in range(2):
        te_gemms._attention(probe, "fprop", torch.empty(1, dtype=torch.bfloat16))

    assert [each.fp8 for each in written if isinstance(each, Attention)] == [False, False]


def multiply_experts(probe, offsets):
    """A Dgrad and a Wgrad of two experts with 32 inputs and 64 outputs, in 768 rows."""
    scales = torch.empty(1, dtype=torch.float8_e8m0fnu)

    def operands(*shapes):
        a, b = (torch.empty(shape, dtype=torch.float8_e4m3fn) for shape in shapes)
        return {"a_tensor": a, "b_tensor": b, "sfa_tensor": scales, "sfb_tensor": scales}

    te_grouped_mlp._gemm(probe, **operands((768, 64, 1), (32, 64, 2)), padded_offsets=offsets)(None)
    te_grouped_mlp._wgrad(probe, **operands((64, 768), (768, 32)), offsets_tensor=offsets)(None)


def shapes(written):
    return {site.pass_: (site.m, site.k, site.n) for site in sites(written)}


def test_spare_rows_of_the_experts_buffer_are_no_tokens(probe, written):
    for tokens in (256, 512):
        multiply_experts(probe, torch.tensor([256, tokens], dtype=torch.int32))
    probe.gemms.flush()

    assert shapes(written) == {"dgrad": (384, 64, 32), "wgrad": (32, 384, 64)}


def test_a_graphs_tokens_are_those_of_its_replay(probe, written, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    multiply_experts(probe, offsets := torch.tensor([-5, 10**9], dtype=torch.int32))
    probe.gemms.flush()
    assert shapes(written)["dgrad"] == (768, 64, 32)

    offsets.copy_(torch.tensor([256, 512]))
    probe.gemms.flush()

    assert shapes(written) == {"dgrad": (512, 64, 32), "wgrad": (32, 512, 64)}


def test_spare_rows_of_a_grouped_tensor_are_no_tokens(probe, written):
    def tokens(width):
        fields = {"quantizer": None, "fake_dtype": torch.bfloat16, "num_tensors": 2}
        sizes = torch.tensor([256, 128])
        return SimpleNamespace(logical_shape=(768, width), first_dims=sizes, **fields)

    weights = [torch.empty(64, 32, dtype=torch.bfloat16)] * 2
    te_gemms._grouped_tensor_gemm(probe, weights, tokens(32), tokens(64))(None)
    te_gemms._grouped_tensor_gemm(probe, weights, tokens(64), tokens(32), layout="NN")(None)
    te_gemms._grouped_tensor_gemm(probe, tokens(32), tokens(64), weights, layout="NT")(None)
    probe.gemms.flush()

    assert shapes(written) == {
        "fprop": (384, 32, 64),
        "dgrad": (384, 64, 32),
        "wgrad": (32, 384, 64),
    }
