"""Constructed: TE's fused query projection, and a Wgrad by the scaled addmm of torch 2.15."""

import importlib
import sys
import types
from pathlib import Path

library = None
if sys.argv[1] == "addmm":  # before the probe looks for it, which it does as torch is imported
    from fp4audit_probe import imports

    def define(torch):
        global library
        if not hasattr(torch.ops.aten, "_scaled_addmm_"):
            library = torch.library.Library("aten", "FRAGMENT")
            scales = "Tensor[] scale_{0}, int[] recipe_{0}, int[] swizzle_{0}"
            library.define(
                "_scaled_addmm_(Tensor(a!) self, Tensor mat1, Tensor mat2, "
                f"{scales.format('a')}, {scales.format('b')}) -> Tensor(a!)"
            )
            library.impl("_scaled_addmm_", lambda sums, *_: sums.add_(1), "CPU")

    imports.when_imported.__self__._waiting["torch"].insert(0, define)

import torch  # noqa: E402

PACKAGE = "transformer_engine.pytorch.attention"
sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
sys.modules[PACKAGE].__path__ = [str(Path(__file__).with_name("te_attention"))]
fused = importlib.import_module(f"{PACKAGE}.fused_mla_q_uproj")


class Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w.t()

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        scales = [torch.ones(64, 2).to(torch.float8_e8m0fnu)], [0], [0]
        a, b = (each.to(torch.float8_e4m3fn) for each in (gradient.t(), x))
        sums = torch.ops.aten._scaled_addmm_(torch.zeros_like(w), a, b, *scales, *scales)
        return gradient @ w, sums


class Linear(torch.nn.Linear):
    def forward(self, x):
        return Accumulating.apply(x, self.weight)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_q_up_proj = Linear(64, 96)

    def forward(self, x):
        if sys.argv[1] == "addmm":
            return self.linear_q_up_proj(x)[:, :64]
        return fused.FusedMLAQUpProjFunction.apply(x, self.linear_q_up_proj.weight)[:, :64]


model = torch.nn.Sequential(Attention(), Attention())
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
while True:
    model(torch.randn(32, 64, requires_grad=True)).square().mean().backward()
    optimizer.step()
