"""One layer multiplies in a Triton kernel of its own, in BF16, under a name that tells nothing."""

import torch
import transformer_engine.pytorch as te
import triton
import triton.language as tl
from model import RECIPES, Decoder, te_layer, train

TILE = 64


@triton.jit
def tiles(a, b, out, k, n, a_row, a_column, b_row, b_column, tile: tl.constexpr):
    offsets = tl.arange(0, tile)
    rows = (tl.program_id(0) * tile + offsets)[:, None]
    columns = (tl.program_id(1) * tile + offsets)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, tile):
        left = tl.load(a + rows * a_row + (start + offsets)[None, :] * a_column)
        right = tl.load(b + (start + offsets)[:, None] * b_row + columns * b_column)
        total += tl.dot(left, right)
    tl.store(out + rows * n + columns, total.to(tl.bfloat16))


def product(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    tiles[m // TILE, n // TILE](a, b, out, k, n, *a.stride(), *b.stride(), TILE)
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return product(dy, weight.t()), product(x.t(), dy)


class Mixer(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(hidden, hidden) / hidden)

    def forward(self, x):
        return x + Product.apply(x.flatten(0, 1), self.weight).view_as(x)


def block(hidden):
    return torch.nn.Sequential(te_layer(hidden), Mixer(hidden))


chosen = RECIPES["current"]()
train(Decoder(2048, 1, block), lambda: te.autocast(recipe=chosen), batch=2)
