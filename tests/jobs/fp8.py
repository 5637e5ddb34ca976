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


class SideBySide(torch.nn.ModuleDict):
    """Adds up its layers. Some of their names say how they are called."""

    def forward(self, x):
        y = x
        for kind, layer in self.items():
            with torch.set_grad_enabled(kind != "resting"):
                part = layer(x)
            y = y + (part.detach() if kind == "detached" else part)
            if kind == "tied":
                y = y + layer.weight[: len(x)] + layer(x.roll(1, 0))
        return y
