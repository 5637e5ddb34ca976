"""FP8 layers that change between inspected windows, on the CPU: changing_windows.py FOLDER COUNT

Each layer is named for how it changes. Prints what is alive after each window, as JSON.
"""

import gc
import json
import sys
from importlib import import_module

import torch
from fp8 import WIDTH, Linear

from fp4audit.probe.backends import BACKENDS
from fp4audit.probe.core import Probe
from fp4audit.probe.events import INSPECTED, UNTRACED
from fp4audit.probe.instrument import Window
from fp4audit.probe.instruments.stored_weights import StoredWeights
from fp4audit.probe.plan import Plan
from fp4audit.probe.record import Record


def product(a, b, dtype):
    if dtype is torch.bfloat16:
        return a @ b.T
    scales = [x.abs().max().float() / torch.finfo(dtype).max for x in (a, b)]
    a, b = ((x / s).to(dtype) for x, s in zip((a, b), scales, strict=True))
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, *scales, out_dtype=torch.bfloat16)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, dtype):
        ctx.operands = x, weight, dtype
        return product(x, weight, dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, dtype = ctx.operands
        return product(dy, weight.T, dtype), product(dy.T, x.T, dtype), None


class Recast(Linear):
    def forward(self, x):
        dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
        return Function.apply(x, self.weight, dtypes[step % 3])


class Model(torch.nn.ModuleDict):
    def forward(self, x):
        return sum(layer(x) for kind, layer in self.items() if kind != "retired" or not step)


def windows():
    yield Window(UNTRACED, 1, [probe.gemms, probe.descriptions])
    for _ in range(int(sys.argv[2])):
        yield Window(INSPECTED, 1, [*numbers, probe.gemms, probe.descriptions])
    yield Window(UNTRACED, 10**9, [])


def close_and_open_again():
    for moment in ("flush", "detach"):
        for instrument in numbers:
            getattr(instrument, moment)()
    for instrument in numbers:
        instrument.attach(probe.schedule.window, probe.schedule.step)


plan = Plan(sys.argv[1], "none", preview="no profiler", wraps_launcher=False, numerics=True)
probe = Probe(plan, Record(plan), [])
for name, file, function in BACKENDS:
    if name in sys.modules:
        backend = import_module(f"fp4audit.probe.backends.{file}")
        getattr(backend, function)(probe, sys.modules[name])
numbers = [probe.numerics, probe.tap, StoredWeights(probe.record, probe.gemms, probe.optimizers)]
torch.manual_seed(0)
model = Model({"steady": Linear(), "recast": Recast(), "retired": Linear(), "swapped": Linear()})
optimizer, alive = torch.optim.SGD([*model.parameters()][:3], lr=1e-3), []
probe.schedule.run(windows())
for step in range(1 + int(sys.argv[2])):
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    if step % 6 == 5:
        abandoned = model(x)
        close_and_open_again()
        abandoned.float().square().mean().backward()
        del abandoned
        model.zero_grad()
        close_and_open_again()
    model(x).float().square().mean().backward()
    if step % 2:
        model["swapped"] = Linear()
    optimizer.step()
    model.zero_grad()
    if step % 6 == 0:
        gc.collect()
        alive.append(
            sum(issubclass(type(each), (torch.Tensor, Linear)) for each in gc.get_objects())
        )
print(json.dumps(alive))
