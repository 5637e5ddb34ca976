"""Healthy: a node of its own runs the delayed Wgrad of a later layer, as Megatron's MoE may."""

import torch
import transformer_engine.pytorch as te
from model import RECIPES, Decoder, train


class RunsWgrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.backward_dw()
        return gradient, None


class Pair(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.first = te.Linear(size, size, bias=False)
        self.second = te.Linear(size, size, bias=False, delay_wgrad_compute=True)

    def forward(self, x):
        return self.second(self.first(RunsWgrad.apply(x, self.second)))


chosen = RECIPES["current"]()
train(Decoder(1024, 2, Pair), lambda: te.autocast(recipe=chosen), batch=2)
