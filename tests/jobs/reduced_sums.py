"""FP8 layers with three microbatches on several ranks, on the CPU: reduced_sums.py WAY...

Each way wraps a model of its own. Each layer is named for what is done to its gradient.
"""

import sys
from contextlib import ExitStack

import torch
import torch.distributed as dist
from fp8 import WIDTH, Linear
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

KINDS = ("plain", "zeroed", "dropped", "uncleared", "moved")
BY_HAND = [way for way in sys.argv[1:] if way.startswith("by_hand")]


class Model(torch.nn.ModuleDict):
    def forward(self, x):
        return x + sum(layer(x.roll(n, 0)) for n, layer in enumerate(self.values()))


def wrapped(way):
    model = Model({kind: Linear() for kind in KINDS})
    if way.startswith("by_hand"):
        return model
    if way.startswith("ddp"):
        return DistributedDataParallel(model, gradient_as_bucket_view="views" in way)
    if way.startswith("fsdp2"):
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        # The last layers stay with the root, which is not sharded again after its forward pass.
        for module in (model["zeroed"], model["moved"], model):
            fully_shard(module, mesh=mesh)
        return model
    options = {"device_id": torch.device("cpu"), "use_orig_params": "orig" in way}
    layers = {kind: FullyShardedDataParallel(x, **options) for kind, x in model.items()}
    return FullyShardedDataParallel(Model(layers), **options)


def microbatch(is_last):
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    with ExitStack() as stack:
        for way, model in models.items():
            waits = "no_sync" in way and not is_last
            if way.startswith("fsdp2"):
                model.set_requires_gradient_sync(not waits)
            elif waits:
                stack.enter_context(model.no_sync())
        outputs = (model(x).float() - x.detach().roll(1, 1) for model in models.values())
        sum(each.square().mean() for each in outputs).backward()


def reduce(way, sums=None):
    """`sums` are reduced in place of some weights' gradients, and then take their place."""
    if not (weights := [weight for name, weight in named if name.startswith(f"{way}.")]):
        return
    parts = [(sums or {}).get(weight, weight.grad) for weight in weights]
    if "flat" in way or "scattered" in way:
        # Neither the place, the type nor the size of a gradient stays as it was.
        flat = torch.cat([torch.ones(6), *(part.float().flatten() for part in parts)]) / 3
        if "blocking" in way:
            dist.all_reduce(flat)
        elif "flat" in way:
            dist.all_reduce(flat, async_op=True).wait()
        else:
            own = flat.new_empty(len(flat) // dist.get_world_size())
            dist.reduce_scatter_tensor(own, flat)
            dist.all_gather_into_tensor(flat, own)
        parts = flat[6:].view(-1, WIDTH, WIDTH)
    elif "gathered" in way:
        for part in parts:
            dist.all_gather(others := [torch.empty_like(part) for _ in range(2)], part)
            part.copy_(sum(others))
    else:
        for work in [dist.all_reduce(part, async_op="async" in way) for part in parts]:
            work and work.wait()
    for weight, part in zip(weights, parts, strict=True):
        weight.grad = part.bfloat16() / dist.get_world_size()


def step():
    moved = {weight: 0 for name, weight in named if "moved" in name and "no_sync" not in name}
    for number in range(3):
        for name, weight in named:
            if "dropped" in name:
                weight.grad = None
            elif "zeroed" in name and weight.grad is not None:
                weight.grad.zero_()
        for way in (way for way in models if "probing" in way):
            x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
            torch.autograd.grad(models[way](x).square().mean(), [*models[way].parameters()])
        microbatch(number == 2)
        for way in BY_HAND:
            if "each_pass" in way:
                reduce(way)
        for weight in moved:
            moved[weight] = moved[weight] + weight.grad.float()
            # The last pass's gradient stays in sight, as if it were the only one.
            weight.grad = weight.grad if number == 2 else None
    late = [way for way in BY_HAND if "each_pass" not in way]
    for name, weight in named:
        if weight in moved and name.partition(".")[0] not in late:
            weight.grad = moved[weight].bfloat16()
    for way in late:
        reduce(way, moved)
    optimizer.step()
    for name, weight in named:
        weight.grad = weight.grad if "uncleared" in name else None


dist.init_process_group("gloo")
torch.manual_seed(0)
models = torch.nn.ModuleDict({way: wrapped(way) for way in sys.argv[1:]})
named = list(models.named_parameters())
optimizer = torch.optim.SGD(models.parameters(), 0.1, foreach=False)
torch.manual_seed(1 + dist.get_rank())
for _ in range(12):
    step()
