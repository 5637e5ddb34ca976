"""An autotuned Triton GEMM that is named for FP8, but multiplies gradients in FP16."""

import torch
import triton
import triton.language as tl
from model import Decoder, train


@triton.autotune([triton.Config({"tile": size}, num_warps=4) for size in (64, 128)], ["n", "k"])
@triton.jit
def scaled_e4m3_gemm(x, w, y, n, k, widens: tl.constexpr, tile: tl.constexpr):
    down = tl.program_id(0) * tile + tl.arange(0, tile)
    across = tl.program_id(1) * tile + tl.arange(0, tile)
    result = tl.zeros((tile, tile), tl.float32)
    for done in range(0, k, 64):
        inner = done + tl.arange(0, 64)
        rows = tl.load(x + down[:, None] * k + inner[None, :])
        columns = tl.load(w + across[None, :] * k + inner[:, None])
        if widens:
            rows, columns = rows.to(tl.float16), columns.to(tl.float16)
        result = tl.dot(rows, columns, result)
    tl.store(y + down[:, None] * n + across[None, :], result.to(tl.bfloat16))


def multiply(x, w, widens=False):
    scales = [each.abs().max().clamp(min=1e-20) / 256 for each in (x, w)]
    x, w = (
        (v / s).contiguous().to(torch.float8_e4m3fn) for v, s in zip((x, w), scales, strict=True)
    )
    y = torch.empty(len(x), len(w), device="cuda", dtype=torch.bfloat16)
    launch = scaled_e4m3_gemm[lambda meta: (len(x) // meta["tile"], len(w) // meta["tile"])]
    launch(x, w, y, len(w), x.shape[1], widens)
    return y * scales[0] * scales[1]


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return multiply(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return multiply(gradient, weight.t(), True), multiply(gradient.t(), x.t(), True)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return Multiply.apply(x.flatten(0, 1), self.weight).view_as(x)


train(Decoder(1024, 2, lambda size: Linear(size, size, bias=False)), batch=2)
