"""Constructed: a squared-ReLU MLP in emulated NVFP4 or MXFP8, whose weak channels come mid-run.

    weak_channels.py FORMAT [--weak-from STEP] [--steps N] [--scale S] [--dead]

A tenth of FC1's rows, and the same columns of FC2, are scaled down just before that step. Steps
count from 1. With `--dead` those channels are masked instead, which is no fault of the format.
"""

import argparse
import warnings

import torch

from fp4audit.probe.numerics.emulation import RECIPES, hadamard, quantize

WIDTH, HIDDEN, TOKENS = 128, 512, 128
parser = argparse.ArgumentParser()
parser.add_argument("format", choices=["nvfp4", "mxfp8"])
parser.add_argument("--weak-from", type=int)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--scale", type=float, default=0.03)
parser.add_argument("--dead", action="store_true")
options = parser.parse_args()

SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1, HADAMARD = torch.cat([SIZES, -SIZES]), hadamard(torch.eye(16))
rounding = torch.Generator().manual_seed(0)


def cast(x, scheme):
    """The elements and the block scales, in the types by which a GEMM's format is known."""
    if scheme.hadamard:  # without a GEMM, which would count as one of the layer's
        x = (x.reshape(-1, 16, 1) * HADAMARD).sum(1).view(x.shape)
    values, scales, tensor_scale, block = quantize(x, scheme._replace(hadamard=False), rounding)
    scales = (scales * tensor_scale).repeat_interleave(block[0], 0)
    if scheme.element == "e4m3":
        return values.to(torch.float8_e4m3fn), scales.to(torch.float8_e8m0fnu)
    codes = (torch.bucketize(values.abs().contiguous(), SIZES) + 8 * (values < 0)).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2), scales


def decoded(x, scales):
    if x.dtype == torch.float4_e2m1fn_x2:
        packed = x.view(torch.uint8).int()
        x = E2M1[torch.stack([packed & 15, packed >> 4], -1)]
    return (x.float().reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(1)


def scaled_mm(a, b, scale_a, scale_b, *_, **__):
    return decoded(a, scale_a) @ decoded(b.T, scale_b).T


# The CPU's own kernel takes no block scales.
library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    library.impl("_scaled_mm", scaled_mm, "CPU")


def product(pass_, left, right):
    (a, scale_a), (b, scale_b) = map(cast, (left, right), RECIPES[options.format][pass_])
    return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product("fprop", x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product("dgrad", dy, weight.T), product("wgrad", dy.T, x.T)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return Function.apply(x, self.weight)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = Linear(WIDTH, HIDDEN, bias=False), Linear(HIDDEN, WIDTH, bias=False)
        self.alive = torch.ones(HIDDEN)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu().square() * self.alive)


@torch.no_grad()
def weaken(channels):
    if options.dead:
        model.alive[channels] = 0
        return
    for weight, where in ((model.fc1.weight, channels), (model.fc2.weight, (..., channels))):
        weight[where] *= options.scale
        if state := optimizer.state.get(weight):  # or its momentum would lift them again
            state["exp_avg"][where] = 0


torch.set_num_threads(1)
torch.manual_seed(0)
model, weak = Mlp(), torch.randperm(HIDDEN)[: HIDDEN // 10]
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step in range(1, options.steps + 1):
    if step == options.weak_from:
        weaken(weak)
    x = torch.randn(TOKENS, WIDTH, requires_grad=True)
    target = (x.roll(1, 1).relu() * x.roll(2, 1).tanh()).detach()
    loss = (model(x) - target).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item().hex()}")
