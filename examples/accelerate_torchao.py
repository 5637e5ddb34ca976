"""Healthy: accelerate hands the model to torchao, all but its first and last linear layer."""

import torch
from accelerate import Accelerator
from accelerate.utils import AORecipeKwargs

accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[AORecipeKwargs()])
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
for _ in range(12):
    accelerator.backward(model(torch.randn(4096, 2048, device="cuda")).square().mean())
    optimizer.step()
    optimizer.zero_grad()
