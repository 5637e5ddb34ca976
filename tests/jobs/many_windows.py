"""Takes a small job through many windows, and prints what they left behind as JSON.

The arguments are a run folder, the number of windows, and any of: te, compiled, busy_thread.
"""

import gc
import json
import sys
import threading
import tracemalloc
from contextlib import nullcontext
from importlib import import_module
from types import BuiltinFunctionType, FunctionType

import psutil
import torch

from fp4audit.probe.backends import BACKENDS
from fp4audit.probe.core import Probe
from fp4audit.probe.events import INSPECTED, MEASURED, UNTRACED
from fp4audit.probe.instrument import Window
from fp4audit.probe.plan import Plan
from fp4audit.probe.record import Record

ROUTINES = (FunctionType, BuiltinFunctionType, classmethod, staticmethod)
folder, count = sys.argv[1], int(sys.argv[2])
device, linear, precision = "cpu", torch.nn.Linear, nullcontext
if "te" in sys.argv:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    recipe = Float8CurrentScaling()
    device, linear, precision = "cuda", te.Linear, lambda: te.autocast(recipe=recipe)


def activation(x):
    return x.relu()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(64, 64), linear(64, 64)

    def forward(self, x):
        return self.second(activation(self.first(x)))


def libraries():
    """Every function and method of torch and TE, and each kernel that the dispatcher has."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch", "transformer_engine")) and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                members = vars(value) if issubclass(type(value), type) else {"": value}
                routines = {k: x for k, x in members.items() if type(x) in ROUTINES}
                found |= {f"{name}.{key}.{k}": id(x) for k, x in routines.items()}
    operators = torch._C._dispatch_get_all_op_names()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return found | {name: has_kernel(name, "BackendSelect") for name in operators}


def differences(before):
    now = libraries()
    return sorted(name for name in before if now.get(name) != before[name])


def memory():
    gc.collect()
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss, on_gpu


def windows():
    yield Window(UNTRACED, 2, [])
    before = libraries()
    usual = [probe.gemms, probe.facts, probe.descriptions, probe.clock]
    numbers = [probe.numerics, probe.tap]
    for number in range(count):
        if number % 2:
            yield Window(INSPECTED, 1, [*numbers, *usual])
        else:
            yield Window(MEASURED, 1, [probe.casts, probe.collectives, *usual])
        if number == count // 5:
            tracemalloc.start()
        if number == count // 2:
            results["halfway"] = memory()
    results.update(end=memory(), changed=differences(before))
    yield Window(UNTRACED, 10**9, [])


def count_graphs(graph, _inputs):
    results["graphs"] += 1
    return graph


def multiply():
    while "end" not in results:
        torch.ones(8, 8) @ torch.ones(8, 8)


results = {"graphs": 0}
plan = Plan(folder, "none", preview="no profiler", wraps_launcher=False, numerics=True)
probe = Probe(plan, Record(plan), [])
for name, file, function in BACKENDS:
    if name in sys.modules:
        getattr(import_module(f"fp4audit.probe.backends.{file}"), function)(
            probe, sys.modules[name]
        )
probe.casts.hooks.observe(sys.modules[__name__], "activation", lambda _x: None)
model = Model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
schedule = windows()
if "compiled" in sys.argv:
    # As in a check, where compiling takes place in the first window.
    model = torch.compile(model, backend=count_graphs, fullgraph=True)
    next(schedule)
if "busy_thread" in sys.argv:
    threading.Thread(target=multiply).start()
probe.schedule.run(schedule)
while "end" not in results:
    with precision():
        loss = model(torch.randn(32, 64, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps(results))
