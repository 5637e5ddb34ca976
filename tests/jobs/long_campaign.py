"""A very short step, very often: long_campaign.py STEPS STOP...

At each STOP it prints its memory, and waits for a line.
"""

import gc
import resource
import sys
from pathlib import Path

import torch

ONE, FP8 = torch.ones(()), torch.float8_e4m3fn
torch.set_num_threads(1)
torch.manual_seed(0)


def product(a, b):
    a, b = (x.contiguous().to(FP8) for x in (a, b))
    return torch._scaled_mm(a, b.T, ONE, ONE, out_dtype=torch.float32)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return product(x, weight)

    @staticmethod
    def backward(ctx, dy):
        return None, product(dy.T, ctx.saved_tensors[0].T)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight)


model = torch.nn.Sequential(Linear(16, 16, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 1e-7)
x, dy = torch.randn(2, 16, 16)
steps, *stops = map(int, sys.argv[1:])
for step in range(1, steps + 1):
    model(x).backward(dy)
    optimizer.step()
    model[0].weight.grad = None
    if step % 1000 == 0:
        model.eval().train()
    if step in stops:
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        print("waiting", pages * resource.getpagesize(), sys.getallocatedblocks(), flush=True)
        sys.stdin.readline()
print("done")
