"""A gated block, selectively checkpointed and perhaps compiled, and experts used out of order."""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

linear = functools.partial(nn.Linear, bias=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wo = linear(64, 64), linear(64, 64), linear(64, 64)
        self.w1, self.w2, self.w3 = linear(64, 192), linear(192, 64), linear(64, 192)
        self.spare = linear(64, 64) if "spare" in sys.argv else None

    def forward(self, x):
        x = x + self.wo(self.wq(x).sin() * self.wk(x).cos())
        return x + self.w2(F.silu(self.w1(x)) * self.w3(x)).sin()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"w1": (4, 96, 64), "w2": (4, 64, 96), "w3": (4, 96, 64)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 8))

    def forward(self, x):
        def times(rows, weight):
            # A copy with no history, as a quantized weight is.
            return torch._grouped_mm(rows, Copy.apply(weight).transpose(1, 2), offs=ends)

        ends = torch.tensor([16, 48, 64, 80], dtype=torch.int32)
        x = x.bfloat16()
        return times(times(x, self.w1) * times(x, self.w3), self.w2).float()


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.bfloat16()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.float()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), checkpoint_wrapper(Block())])
        self.experts, self.output = Experts(), linear(64, 512)

    def forward(self, x):
        for layer in self.layers:
            # The casts leave compiled code with nothing but a weight's shape.
            with torch.autocast("cpu", torch.bfloat16):
                x = layer(x)
        return self.output(self.experts(x))


model = Model()
if sys.argv[1] != "eager":
    for number, block in enumerate(model.layers):
        model.layers[number] = torch.compile(block, backend=sys.argv[1], fullgraph=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    model(torch.randn(80, 64, requires_grad=True)).square().mean().backward()
    optimizer.step()
