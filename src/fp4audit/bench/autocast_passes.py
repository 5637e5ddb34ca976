"""A real Transformer Engine layer under te.autocast, as work for the timer."""

import functools
from collections import deque

import torch
import transformer_engine.pytorch as te

from fp4audit.probe.timing.linear_passes import Operands, repeated
from fp4audit.probe.timing.timer import Passes


def autocast_passes(operands: Operands, recipe: object) -> Passes:
    """Forward and backward under a recipe, or in BF16 if that is None.

    The layer delays its weight gradient, which is how Dgrad and Wgrad get a time each. Fprop
    can run without the others; they follow a forward pass of their own.
    """
    x, dy, experts = operands.x.detach().requires_grad_(), operands.dy, operands.experts
    make = te.Linear if experts == 1 else functools.partial(te.GroupedLinear, experts)
    layer = make(
        x.shape[1],
        dy.shape[1],
        bias=False,
        params_dtype=torch.bfloat16,
        init_method=torch.nn.init.normal_,
        delay_wgrad_compute=True,
    )
    arguments = (x,) if experts == 1 else (x, [len(x) // experts] * experts)
    outputs: deque[torch.Tensor] = deque()

    def forward(kept: deque[torch.Tensor], repeats: int) -> None:
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            kept.extend(layer(*arguments) for _ in range(repeats))

    return {
        "fprop": functools.partial(forward, deque(maxlen=0)),
        "forward for dgrad": functools.partial(forward, outputs),
        "dgrad": repeated(lambda: torch.autograd.grad(outputs.popleft(), x, dy)),
        "wgrad": repeated(layer.backward_dw),
    }
