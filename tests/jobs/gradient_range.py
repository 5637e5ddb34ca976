"""An FP8 layer whose gradient's range widens from step 15 on: gradient_range.py learnt|outlier"""

import sys

import torch
from fp8_model import TOKENS, WIDTH, Linear

torch.manual_seed(0)
model = torch.nn.Sequential(Linear(WIDTH, WIDTH, bias=False))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 23):
    gradient = torch.randn(TOKENS, WIDTH)
    if step >= 15 and sys.argv[1] == "learnt":
        # As in a fused QKV: such a token's queries get no gradient, but its keys and values do.
        gradient[::3, : WIDTH * 2 // 3] *= 1e-9
    if step >= 15 and sys.argv[1] == "outlier":
        gradient[:, 5] *= 5e4
    (model(torch.randn(TOKENS, WIDTH, requires_grad=True)) * gradient).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
