"""Which forward GEMM a backward one belongs to, in a window that opens in mid-run."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.events import Scope  # noqa: E402
from fp4audit.probe.layers.owners import LINEAR, Layers  # noqa: E402
from fp4audit.probe.layers.tape import Forward, Tape  # noqa: E402


def test_a_function_that_makes_nodes_before_its_gemm_is_of_this_window():
    forward = Forward(Layers().get(LINEAR, None, "first", 8, 8), 8, 8, 8, Scope(), None)
    bias = torch.ones(8, requires_grad=True)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, bias):
            with torch.enable_grad():  # as Transformer Engine casts an FP32 bias
                bias.bfloat16()
            tape.add(forward, None)
            return bias.clone()

    earlier = bias * 2
    tape = Tape(begins_late=True)
    result = Function.apply(bias)

    assert tape.of_node(result.grad_fn) == [forward]
    assert tape.of_node(earlier.grad_fn) == []
