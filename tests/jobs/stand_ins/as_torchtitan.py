"""Constructed: torchtitan's NVFP4 recipe, which leaves the last block out, and its chunked loss."""

import types

import torch
import torchao  # noqa: F401
from torch import nn
from torchtitan.components.loss import ChunkedLoss
from torchtitan.components.quantization import nvfp4

nvfp4.NVFP4LinearConverter(types.SimpleNamespace(fqns=nvfp4.nvfp4_bf16_tail_fqns(3, 0.15)))
kinds = (nvfp4.NVFP4Linear, nn.Linear, nn.Linear)
model = nn.Sequential()
model.layers = nn.Sequential(*(nn.Sequential(kind(128, 128)) for kind in kinds))
head = nn.Linear(128, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    loss = ChunkedLoss()(model(torch.randn(64, 128)), head)
    print("loss", loss.item(), flush=True)
    loss.backward()
    optimizer.step()
