"""What trainers do to their optimizers and states: like_trainers.py CASE."""

import sys

import torch
from fp8_model import WIDTH, Linear, Model, loss_of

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


def converted():
    train(14)
    model.layers[1] = Linear(WIDTH, WIDTH, bias=False)
    train(18)


def dropped():
    train(14)
    held = inner.param_groups[0]["params"]
    held[:] = [weight for weight in held if weight is not model.layers[1].weight]
    train(18)


def uncopied():
    """One master goes on alone, and gets as far from its weight as many steps would take it."""
    masters = {weight: weight.detach().clone() for weight in model.parameters()}
    inner.param_groups[0].update(params=list(masters.values()), lr=1e-2)
    for step in range(1, 33):
        loss_of(model).backward()
        for weight, master in masters.items():
            master.grad = weight.grad.clone()
        inner.step()
        model.zero_grad()
        for weight, master in masters.items():
            if step < 14 or weight is not model.layers[1].weight:
                weight.data.copy_(master)
            elif step == 14:
                master += 2 * master.std() * torch.randn_like(master)


globals()[sys.argv[1]]()
