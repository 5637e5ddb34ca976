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


def fresh():
    """Megatron's distributed optimizer loads its own empty state."""
    inner.load_state_dict(inner.state_dict())
    model.layers[2].gain = 2
    train(13)


def pretrained():
    model.load_state_dict(model.state_dict())
    model.layers[1].is_high = True
    model.layers[2].gain = 2
    train(4)
    model.layers[1].is_high = False
    train(9)


globals()[sys.argv[1]]()
