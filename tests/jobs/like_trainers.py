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


def with_masters(
    steps, is_fed=lambda step: True, is_copied=lambda step: True, rate=1e-2, thaws_in=1, jump=0
):
    """The two say in which steps layer 1's master gets its gradient, and is copied back."""
    masters = {weight: weight.detach().clone() for weight in model.parameters()}
    inner.param_groups[0].update(params=list(masters.values()), lr=rate)
    odd = model.layers[1].weight
    for step in range(1, steps + 1):
        odd.requires_grad_(step >= thaws_in)
        loss_of(model).backward()
        for weight, master in masters.items():
            master.grad = weight.grad.clone() if weight is not odd or is_fed(step) else None
        inner.step()
        model.zero_grad()
        for weight, master in masters.items():
            if weight is not odd or is_copied(step):
                weight.data.copy_(master)
            elif is_copied(step - 1):  # as far from its weight as many steps would take it
                master += jump * master.std() * torch.randn_like(master)


def uncopied():
    with_masters(32, is_copied=lambda step: step < 14, jump=2)


def lagging():
    with_masters(45, is_copied=lambda step: step < 14, rate=1e-3)


def starved():
    with_masters(32, is_fed=lambda step: step < 14)


def starved_at_a_low_rate():
    with_masters(140, is_fed=lambda step: step < 14, rate=2e-5)


def thawed():
    """Layer 1 begins to train just as a look comes, which ends before its master is copied back."""
    with_masters(75, is_fed=lambda step: step > 30, thaws_in=31)


def thawed_and_starved():
    with_masters(45, is_fed=lambda step: False, thaws_in=25)


def mastered():
    with_masters(75)


def fed_now_and_then():
    with_masters(75, is_fed=lambda step: step % 5 == 3)


globals()[sys.argv[1]]()
