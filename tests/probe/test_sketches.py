"""The sketches of weights such as Megatron and Transformer Engine make."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.instrument import Step, Window  # noqa: E402
from fp4audit.probe.instruments import sketches  # noqa: E402
from fp4audit.probe.layers.owners import LINEAR, Layers  # noqa: E402


def linear():
    torch.manual_seed(0)
    module = torch.nn.Linear(64, 128)
    module.weight.grad = torch.randn(128, 64)
    return module


def written(module, optimizer=None, count=1):
    events, layers = [], Layers()
    record = SimpleNamespace(write=events.append, note=pytest.fail, is_rehearsal=False)
    layers.get(LINEAR, module, "", 64, 128)
    instrument, step = sketches.Sketches(record, layers), Step(count, count, False, False)
    instrument.attach(Window("measured", 5, [], warmup=3), step)
    instrument.before_update(step, optimizer)
    instrument.end_step(step)
    return events


def test_main_grad_counts_and_the_layout_in_memory_does_not():
    fused = linear()
    fused.weight.main_grad = fused.weight.grad.T.contiguous().T
    fused.weight.grad = torch.zeros(128, 64)

    assert written(fused) == written(linear()) != []


@pytest.mark.parametrize(
    ("part", "mark"), [((0, 8192), ""), ((100, 8192), "@100+8092"), (None, "@0+0")]
)
def test_a_sketch_tells_which_part_a_distributed_optimizer_reduced(part, mark):
    module = linear()
    distributed = SimpleNamespace(
        model_param_gbuf_map={module.weight: 0} if part else {},
        _get_model_param_range_map=lambda _: {"param": SimpleNamespace(start=part[0], end=part[1])},
    )

    (sketch,) = written(module, SimpleNamespace(chained_optimizers=[distributed]))

    assert sketch.gradient.split()[0] == f"1x128x64{mark}"


def test_a_quantized_weight_is_read_by_its_values():
    class Quantized(torch.Tensor):
        __module__ = "transformer_engine.pytorch.tensor"

        def dequantize(self, *, dtype):
            return linear().weight.detach().to(dtype)

    module = linear()
    module.weight = torch.nn.Parameter(torch.zeros(128, 64).as_subclass(Quantized))
    module.weight.main_grad = linear().weight.grad

    ((sketch,), (plain,)) = written(module), written(linear())

    assert sketch.weights == plain.weights.replace("plain", "quantized")


def test_few_ranks_of_a_large_job_keep_sketches(monkeypatch):
    module, chosen = linear(), []
    monkeypatch.setenv("WORLD_SIZE", "1024")
    for rank in range(130):
        monkeypatch.setenv("RANK", str(rank))
        chosen += [rank] * len(written(module))

    assert chosen == [0, 64, 128]
