"""A small model of hand-written FP8 layers, for the CPU."""

from functools import partial

import fp8
import torch

WIDTH = TOKENS = 128
# Some of its gradients are all zero.
product = partial(fp8.product, out_dtype=torch.float32, least_amax=1e-30)
torch.set_num_threads(1)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product(dy, weight.T), product(dy.T * ctx.gain, x.T), None


class Linear(torch.nn.Linear):
    gain, is_high = 1, False

    def forward(self, x):
        if self.is_high or not self.training:
            return super().forward(x)
        return Function.apply(x, self.weight, self.gain)


class Model(torch.nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = torch.nn.ModuleList(Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))
        self.norm, self.lm_head = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 8)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.lm_head(self.norm(x))


def loss_of(model):
    x = torch.randn(TOKENS, WIDTH, requires_grad=True)
    return (model(x) - x.detach()[:, :8]).square().mean()
