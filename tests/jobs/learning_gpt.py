"""A compiled transformer of hand-written FP8 layers that learns a text: learning_gpt.py STEPS

As its attention grows sharp, a few tokens come to hold the gradients of its queries and keys.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH, BATCH, HEADS = 128, 64, 4, 4
TEXT = Path(__file__).parents[2] / "examples" / "preview_text.txt"


def cast(x, dtype):
    limit = torch.finfo(dtype).max
    scale = x.float().abs().max().clamp(min=1e-12) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def product(a, of_a, b, of_b):
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, of_a, of_b, out_dtype=torch.bfloat16)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        casts = *cast(x, torch.float8_e4m3fn), *cast(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(*casts)
        return product(*casts)

    @staticmethod
    def backward(ctx, dy):
        (x, of_x, weight, of_weight), (dy, of_dy) = ctx.saved_tensors, cast(dy, torch.float8_e5m2)
        return product(dy, of_dy, weight.T, of_weight), product(dy.T, of_dy, x.T, of_x).float()


class Linear(nn.Linear):
    def __init__(self, inputs=WIDTH, outputs=WIDTH):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return Product.apply(x, self.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (Linear() for _ in range(4))
        self.up, self.down = Linear(outputs=4 * WIDTH), Linear(inputs=2 * WIDTH)

    def forward(self, x):
        normed = F.rms_norm(x, [WIDTH])
        heads = (
            each(normed).view(BATCH, LENGTH, HEADS, -1) for each in (self.wq, self.wk, self.wv)
        )
        mixed = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in heads), is_causal=True)
        x = x + self.wo(mixed.transpose(1, 2).reshape(-1, WIDTH))
        gate, up = self.up(F.rms_norm(x, [WIDTH])).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers, self.lm_head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = (self.embed(tokens) + self.places.weight).flatten(0, 1).bfloat16()
        return self.lm_head(F.rms_norm(self.layers(x).float(), [WIDTH]))


torch.manual_seed(0)
model, text = Model(), torch.tensor(list(TEXT.read_bytes())).unfold(0, LENGTH + 1, 1)
for block in model.layers:
    block.compile()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for _ in range(int(sys.argv[1])):
    tokens = text[torch.randint(len(text), (BATCH,))]
    F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
