"""A hand-written FP8 layer for jobs on the CPU."""

import torch

WIDTH = 128


def product(a, b, out_dtype=torch.bfloat16, least_amax=0):
    scales = [x.abs().max().float().clamp(min=least_amax) / 448 for x in (a, b)]
    a, b = ((x / s).to(torch.float8_e4m3fn) for x, s in zip((a, b), scales, strict=True))
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, *scales, out_dtype=out_dtype)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product(dy, weight.T), product(dy.T, x.T)


class Linear(torch.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return Function.apply(x, self.weight)
