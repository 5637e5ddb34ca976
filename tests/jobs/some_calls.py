"""Hand-written FP8 layers that run four times a step, on the CPU: some_calls.py [WORD]...

Each layer is named for how its later calls differ from its first.
"""

import sys

import torch
from fp8 import Function, Linear
from torch.utils.checkpoint import checkpoint

WORDS = set(sys.argv[1:])
HEALTHY = ["same", "recomputed", "reentrant", "evaluated", "retained", "input_is_data"]


class Layer(Linear):
    def forward(self, x, is_activated=False):
        y = Function.apply(x, self.weight)
        return y.tanh() if is_activated else y


class Starving(torch.Tensor):
    """Constructed: stands for a GPU on which the probe's next sample finds no memory."""

    @property
    def _local_tensor(self):
        raise torch.cuda.OutOfMemoryError("out of memory")


class Model(torch.nn.ModuleDict):
    def forward(self, x, number):
        return sum(self.run(kind, layer, x, number) for kind, layer in self.items())

    def run(self, kind, layer, x, number):
        if number and kind in ("recomputed", "reentrant"):
            return checkpoint(layer, x, use_reentrant=kind == "reentrant")
        if number and kind == "evaluated":
            with torch.no_grad():
                return layer(x)
        if kind == "retained":
            (y := layer(x)).float().square().mean().backward(retain_graph=True)
            return y
        if number and kind == "by_keyword":
            return layer(x=x)
        if number == 2 and "starved" in WORDS:
            return layer(x.as_subclass(Starving)).as_subclass(torch.Tensor)
        x = x.detach() if number and kind == "input_is_data" else x
        return layer(x, number == 3 and kind == "activated")


torch.manual_seed(0)
kinds = ["same"] if "starved" in WORDS else [*HEALTHY, "activated", "by_keyword"]
model = Model({kind: Layer() for kind in kinds})
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(12):
    for number in range(4):
        x = torch.randn(64, 128, dtype=torch.bfloat16, requires_grad=True)
        (model(x, number).float() - x.detach()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
