"""Hand-written FP8 layers with several microbatches, on the CPU: sums.py [WORD]...

Each layer is named for what is done to it. The words change the whole loop.
"""

import os
import sys

import torch
import torch.distributed as dist
from fp8 import WIDTH, Linear, SideBySide

WORDS = set(sys.argv[1:])
HEALTHY = ["plain", "tied", "penalized", "masked", "moved", "mastered", "resting"]
FAULTY = ["cleared", "uncleared", "detached", "uncopied", "assigned"]
KINDS = ["plain"] if WORDS - {"healthy", "faulty"} else HEALTHY + FAULTY * ("faulty" in WORDS)


def loss_of(model):
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    loss = (model(x).float() - x.detach().roll(1, 1)).square().mean()
    return loss + model["penalized"].weight.float().norm() if "penalized" in KINDS else loss


def microbatch(number):
    if "cleared" in model:
        model["cleared"].zero_grad()
    if "probing" in WORDS:
        torch.autograd.grad(loss_of(model), model["plain"].weight)
    (1024 * loss_of(replica)).backward()
    for kind in {"moved", "assigned"} & masters.keys():
        earlier = masters[kind].grad if number and kind == "moved" else 0
        masters[kind].grad = model[kind].weight.grad.float() + earlier
        model[kind].zero_grad()


def update():
    for kind in {"mastered", "uncopied"} & masters.keys():
        masters[kind].grad = model[kind].weight.grad.float()
    if "masked" in model:
        model["masked"].weight.grad[:, ::3] = 0
    if "by_value" in WORDS:
        torch.nn.utils.clip_grad_value_(held, model["plain"].weight.grad.float().std().item())
    torch.nn.utils.clip_grad_norm_(held, 1.0 if "uncleared" not in model else torch.inf)
    optimizer.step()
    for kind in masters.keys() - {"uncopied"}:
        model[kind].weight.data.copy_(masters[kind])
    clear()


def clear():
    for kind in model.keys() - {"uncleared"}:
        model[kind].zero_grad()


def train_a_critic():
    """Its gradient from the other model's pass is thrown away."""
    critic.zero_grad()
    loss_of(critic).backward()
    of_critic.step()
    loss_of(critic).backward()


if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(int(os.environ["RANK"]) if "own_seeds" in WORDS else 0)
model = replica = SideBySide({kind: Linear() for kind in KINDS})
if "RANK" in os.environ:
    replica = torch.nn.parallel.DistributedDataParallel(model, init_sync="own_seeds" not in WORDS)
    torch.manual_seed(1 + int(os.environ["RANK"]))
with_masters = {"moved", "mastered", "uncopied", "assigned"} & set(KINDS)
masters = {kind: model[kind].weight.detach().float() for kind in sorted(with_masters)}
held = [masters.get(kind, layer.weight) for kind, layer in model.items()]
optimizer = torch.optim.AdamW(held, 2e-6)  # as in step 12 of a long warm-up
if "adversary" in WORDS:
    critic = SideBySide({"critic": Linear()})
    of_critic = torch.optim.AdamW(critic.parameters(), 2e-6)
for step in range(5 if "short" in WORDS else 13):
    if "adversary" in WORDS:
        train_a_critic()
    # Only the last steps, to save time.
    for number in range(1024 if "long" in WORDS and step == 11 else 3):
        microbatch(number)
    if "skipping" in WORDS and step == 11:
        clear()
    else:
        update()
    print("state", sum(each.double().sum() for each in held).item().hex())
