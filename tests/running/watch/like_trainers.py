"""What stock trainers do around their steps: like_trainers.py CASE."""

import sys

import torch
from fp8_model import Model, loss_of

torch.manual_seed(0)
model = Model()
inner = torch.optim.AdamW(model.parameters(), 1e-3)


class Container(torch.optim.Optimizer):
    def step(self):
        inner.step()


def train(steps, optimizer=inner):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        model.zero_grad()


def resumed_after_100():
    """Megatron warms fused functions up. To load a state, both it and torchtitan first make one."""
    container = Container(model.parameters(), {})
    torch.ones(1, requires_grad=True).backward()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    inner.step()
    for state in inner.state.values():
        state["step"].fill_(100)
    train(14, container)


globals()[sys.argv[1]]()
