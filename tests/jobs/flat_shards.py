"""FP8 layers in one flat parameter of FSDP1, each named for what is done to it: [orig]"""

import functools
import sys

import fp8
import torch
import torch.distributed as dist
from fp8 import WIDTH, Linear
from torch.distributed.fsdp import FullyShardedDataParallel

fp8.product = functools.partial(fp8.product, least_amax=1e-20)  # a zero would give it NaN


class Masked(torch.autograd.Function):
    """Only the first rows of the weight before it learn."""

    @staticmethod
    def forward(ctx, y, rows):
        ctx.rows = rows
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * (torch.arange(WIDTH) < ctx.rows), None


class Model(torch.nn.ModuleDict):
    def forward(self, x):
        with torch.no_grad():
            x = x + self["resting"](x)
        x = x.requires_grad_()
        y = self["first"](x) + Masked.apply(self["masked"](x), WIDTH // 4)
        return self["last"](y + Masked.apply(self["dead"](x), 0) + self["orphaned"](x))


dist.init_process_group("gloo")
torch.manual_seed(0)
options = {"device_id": torch.device("cpu"), "use_orig_params": "orig" in sys.argv}
# The second of two ranks holds the zero half of the masked layer.
model = Model({kind: Linear() for kind in ("first", "resting", "masked", "dead", "last")})
model["orphaned"] = orphaned = FullyShardedDataParallel(Linear(), **options)
model = FullyShardedDataParallel(model, **options)
left_out = set(orphaned.parameters())
optimizer = torch.optim.SGD([x for x in model.parameters() if x not in left_out], 0.1)
torch.manual_seed(1 + dist.get_rank())
for _ in range(12):
    model(torch.randn(64, WIDTH, dtype=torch.bfloat16)).square().mean().backward()
    optimizer.step()
    model.zero_grad()
