"""Which shapes `check` times after the steps, and that trouble there is never a gap.

The timer needs a GPU, so a stand-in takes its place; tests/gpu/test_bench.py runs the real one.
"""

import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")


from fp4audit.probe.events import MEASURED, Note, Problem, Scope
from fp4audit.probe.instrument import Step, Window
from fp4audit.probe.instruments import references
from fp4audit.probe.instruments.casts import Casts
from fp4audit.probe.instruments.gemms import Call, Gemms
from fp4audit.probe.layers.owners import Layers
from fp4audit.probe.layers.tape import Forward
from fp4audit.probe.plan import Plan
from fp4audit.probe.record import Record

LAYERS = [("fp8", 64, 64), ("bf16", 64, 128), ("bf16", 64, 100), ("bf16", 64, 8192)]


class DelayedScaling:
    pass


class Float8CurrentScaling:
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Takes the stand-in for timing one reference, and gives the notes and problems recorded."""
    regions = {"off": (DelayedScaling(), None), "on": (Float8CurrentScaling(), None)}
    te = SimpleNamespace(FP8GlobalStateManager=SimpleNamespace(autocast_arguments=regions))
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.quantization", te)
    monkeypatch.setattr(references, "_fits_in_memory", lambda *shape: True)
    record = Record(Plan(str(tmp_path), "torch"))
    written = []
    monkeypatch.setattr(record, "write", written.append)
    profiler = SimpleNamespace(push=lambda label: None, pop=lambda: None)
    gemms = Gemms(record, profiler, Layers(), Casts(record, profiler))
    gemms.attach(Window(MEASURED, 1, [gemms]), Step(1, 1, False, True))
    for index, (precision, k, n) in enumerate(LAYERS):
        layer = gemms.layers.get("linear", None, str(index), k, n)
        forward = Forward(layer, 256, k, n, Scope("on", "Float8CurrentScaling"), None)
        gemms.open(Call("te", 256, k, n, precision, "", on_gpu=False), forward, "fprop")(None)

    def run(time):
        monkeypatch.setattr(references, "_time", lambda reference, record: time(reference))
        references.time_references(gemms, record)
        assert not [event for event in written if isinstance(event, Problem)]
        return list(dict.fromkeys(event.message for event in written if isinstance(event, Note)))

    return run


def test_low_layers_get_bf16_and_fallbacks_the_recipe_in_force(run):
    timed = []
    assert run(timed.append) == []
    assert [(each.quantized, each.shape) for each in timed] == [
        (False, (256, 64, 64)),
        (True, (256, 64, 128)),
    ]
    assert isinstance(timed[1].passes.keywords["recipe"], Float8CurrentScaling)


def test_an_error_is_a_note_and_the_rest_go_on(run):
    def fail(reference):
        raise AttributeError("no such quantizer")

    assert run(fail) == [
        "Some shapes have no BF16 reference: no such quantizer",
        "Some shapes have no low-precision reference: no such quantizer",
    ]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("_fits_in_memory", lambda *shape: False, "memory was short"), ("BUDGET_S", -1, "time ran")],
)
def test_nothing_is_timed_without_memory_or_time(run, monkeypatch, name, value, cause):
    monkeypatch.setattr(references, name, value)
    timed = []
    notes = run(timed.append)
    assert timed == [] and len(notes) == 2 and all(cause in note for note in notes)
