"""Triton's real compiler, for any card: triton_job.py CAPABILITY.

Constructed: the driver, which loads and launches nothing.
"""

import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

SIZE = tl.constexpr(128)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
        launcher_cls=lambda *_: lambda *_: None,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda _: None,
        ),
    )
)


@triton.jit
def tiles(x, w, y, depth: tl.constexpr):
    across, inner = tl.arange(0, SIZE), tl.arange(0, depth)
    rows = tl.load(x + across[:, None] * SIZE + inner[None, :])
    columns = tl.load(w + across[None, :] * SIZE + inner[:, None])
    result = tl.dot(rows, columns, input_precision="ieee")
    tl.store(y + across[:, None] * SIZE + across[None, :], result)


@triton.jit
def _fwd_kernel(x, gate, y):
    at = tl.arange(0, SIZE)
    tl.store(y + at, tl.load(x + at) * tl.sigmoid(tl.load(gate + at)))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, weight, dtype):
        y = torch.zeros(len(x), len(weight))
        tiles[(1,)](x.to(dtype), weight.to(dtype), y, 16 if dtype == torch.float32 else 128)
        _fwd_kernel[(1,)](x, weight, y)
        return y

    @staticmethod
    def backward(_ctx, gradient):
        return gradient, gradient, None


class Linear(torch.nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight, self.narrow)


model = torch.nn.Sequential()
for name in ("float8_e4m3fn", "bfloat16", "float16", "float32"):
    model.add_module(f"in_{name}", Linear(128, 128, bias=False))
    model[-1].narrow = getattr(torch, name)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(12):
    model(torch.randn(128, 128)).sum().backward()
    optimizer.step()
