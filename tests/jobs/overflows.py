"""Hand-written FP8 layers that turn non-finite: overflows.py WHERE FIRST_STEP LAST_STEP [WAY]."""

import sys

import torch
from torch import nn

where, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def product(a, b, scale=1.0):
    a, b = (x.contiguous().to(torch.float8_e4m3fn) for x in (a, b))
    return torch._scaled_mm(a, b.T, torch.tensor(scale), torch.ones(()), out_dtype=torch.float32)


def fault(place):
    return float("nan") if place == where and first <= step <= last else 1.0


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, name):
        ctx.save_for_backward(x, weight)
        ctx.place = name
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product(dy, weight.T), product(dy.T, x.T, fault(ctx.place)), None


class Linear(nn.Linear):
    def forward(self, x):
        return Function.apply(x, self.weight, self.name)


torch.manual_seed(0)
model = nn.Sequential(*(Linear(64, 64, bias=False) for _ in range(3)))
for name, layer in model.named_children():
    layer.name = name
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
for step in range(1, 13):
    loss = model(torch.randn(32, 64, requires_grad=True)).square().sum()
    (loss * fault("loss")).backward()
    if "skips" in sys.argv and not all(p.grad.isfinite().all() for p in model.parameters()):
        model.zero_grad()
    optimizer.step()
    model.zero_grad()
    if "stops" in sys.argv and step == last:
        raise FloatingPointError
