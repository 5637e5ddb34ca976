"""FP8 experts in one tensor, and weights that are worked out in each call: KIND..., on the CPU."""

import itertools
import sys

import grouped_kernel  # noqa: F401
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

WIDTH, SPLITS = 64, [96, 0, 16, 160, 48]
ENDS = torch.tensor(list(itertools.accumulate(SPLITS)), dtype=torch.int32)


def cast(x, axis):
    scale = x.float().abs().amax(axis, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale.squeeze(axis)


def cast_groups(x):
    parts = [cast(part if len(part) else x[:1], 0) for part in x.split(SPLITS)]
    values = [each[:count].float() for (each, _), count in zip(parts, SPLITS, strict=True)]
    return torch.cat(values).to(torch.float8_e4m3fn), torch.cat([scale for _, scale in parts])


def times(rows, weights, kind=None):
    (a, scale_a), (b, scale_b) = cast(rows, 1), cast(weights, 1)
    scale_b = scale_b.roll(1, 0) if kind == "neighbours_scales" else scale_b
    return torch._scaled_grouped_mm(a, b, scale_a, scale_b, ENDS)


class Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, kind):
        ctx.save_for_backward(x, weights)
        ctx.kind = kind
        return times(x, weights, kind)

    @staticmethod
    def backward(ctx, dy):
        x, weights = ctx.saved_tensors
        (a, scale_a), (b, scale_b) = cast_groups(x), cast_groups(dy)
        ends = ENDS - 16 * (ENDS > 200).int() if ctx.kind == "short_groups" else ENDS
        dw = torch._scaled_grouped_mm(a.T, b, scale_a, scale_b, ends)
        return times(dy, weights.mT), dw, None


class Experts(nn.Module):
    def __init__(self, kind):
        super().__init__()
        outputs = 2 * WIDTH if kind == "wide" else WIDTH
        sizes = torch.arange(1, len(SPLITS) + 1).view(-1, 1, 1) / 50
        self.weight = nn.Parameter((sizes * torch.randn(len(SPLITS), outputs, WIDTH)).bfloat16())
        self.kind = kind

    def forward(self, x):
        weights = self.weight if self.kind == "inputs_first" else self.weight.transpose(-2, -1)
        return Grouped.apply(x, weights, self.kind)


def product(*operands):
    casts = [cast(each.flatten(), 0) for each in operands]
    a, b = (values.view(each.shape) for (values, _), each in zip(casts, operands, strict=True))
    return torch._scaled_mm(a, b.T, casts[0][1], casts[1][1], out_dtype=torch.bfloat16)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x, weight)
        ctx.kind = layer.kind
        return product(x, layer.parametrizations.weight.original if layer.kind == "raw" else weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx = None if ctx.kind in ("no_dgrad", "first") else product(dy, weight.T)
        return dx, product(dy.T, x.T) if ctx.needs_input_grad[1] else None, None


class Noisy(nn.Module):
    """Working the weight out once more would give another, and move the random state."""

    def forward(self, weight):
        return weight * torch.rand_like(weight)


class Linear(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.weight, self.kind = nn.Parameter(torch.randn(WIDTH, WIDTH).bfloat16() / 8), kind
        self.requires_grad_("frozen" not in kind)
        if kind in ("parametrized", "raw"):
            register_parametrization(self, "weight", Noisy())

    def forward(self, x):
        if self.kind == "frozen_without_graph":
            with torch.no_grad():
                return product(x, self.weight)
        return Product.apply(x.detach() if self.kind == "detached" else x, self.weight, self)


class Model(nn.ModuleDict):
    def forward(self, x):
        with torch.no_grad():
            targets = self["frozen_teacher"](x) if "frozen_teacher" in self else 0
        students = {kind: layer for kind, layer in self.items() if kind != "frozen_teacher"}
        results = (layer(x.detach() if kind == "first" else x) for kind, layer in students.items())
        return sum(y[:, :WIDTH] + y[:, -WIDTH:] for y in results) + x - targets


GROUPED = ("square", "wide", "inputs_first", "neighbours_scales", "short_groups")
torch.manual_seed(0)
model = Model({kind: (Experts if kind in GROUPED else Linear)(kind) for kind in sys.argv[1:]})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(12):
    x = torch.randn(sum(SPLITS), WIDTH, dtype=torch.bfloat16, requires_grad=True)
    loss = (model(x).float() - torch.randn(x.shape)).square().mean()
    loss.backward()
    print(f"state {loss.item().hex()} {x.grad.double().sum().item().hex()}")
    optimizer.step()
    optimizer.zero_grad()
