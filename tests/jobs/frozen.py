"""A frozen layer after a trained one, or as its teacher. No operator shows a frozen Dgrad."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

way = sys.argv[1]


def product(a, b):
    """Stands for a kernel of the job's own, or one of Inductor's templates."""
    return (a[:, :, None] * b).sum(1)


class Gated(torch.autograd.Function):
    """Returns half the GEMM's width, or a loss. It does not save the weight."""

    @staticmethod
    def forward(ctx, x):
        first, second = F.linear(x, model.frozen.weight).chunk(2, -1)
        return (first + second).sum() if way == "loss" else first + second

    @staticmethod
    def backward(ctx, gradient):
        return product(gradient.expand(80, 96).repeat(1, 2), model.frozen.weight)


class Copied(torch.autograd.Function):
    """Its Dgrad reads a transposed copy of the weight, which it makes or is given."""

    @staticmethod
    def forward(ctx, x, weight, copy):
        copy = transposed(weight) if copy is None else copy
        ctx.save_for_backward(copy)
        # The forward pass needs it too, or the compiler would save the weight and make it later.
        return F.linear(x, weight) + copy.mean()

    @staticmethod
    def backward(ctx, gradient):
        return product(gradient, ctx.saved_tensors[0].view(64, 192).T.float()), None, None


@torch.library.custom_op("job::transposed", mutates_args=())
def transposed(weight: torch.Tensor) -> torch.Tensor:
    return weight.T.contiguous().bfloat16()


transposed.register_fake(lambda weight: weight.T.contiguous().bfloat16())


def without_operators(graph, _inputs):
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.mm.default and node.meta["val"].shape == (80, 64):
            node.target = product
    graph.recompile()
    return graph.forward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.frozen = nn.Linear(64, 64), nn.Linear(64, 192).requires_grad_(False)
        self.lm_head = nn.Linear(96, 256)
        self.frozen.packed = transposed(self.frozen.weight).flatten() if way == "packed" else None

    def hidden(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in sys.argv):
            if way == "teacher":
                return self.trained(x).repeat(1, 3)[:, :96] * self.frozen(x)[:, :96]
            if way in ("copied", "packed"):
                y = Copied.apply(self.trained(x), self.frozen.weight, self.frozen.packed)
                return y.sin()[:, :96]
            return self.frozen(self.trained(x)).sin()[:, :96].float()

    def forward(self, x):
        if way in ("function", "loss"):
            return self.lm_head(Gated.apply(self.trained(x)).expand(80, 96))
        if "checkpointed" in sys.argv:
            return self.lm_head(checkpoint(hidden, x, use_reentrant=False))
        return self.lm_head(hidden(x).float())


model = Model()
backend = aot_autograd(
    fw_compiler=lambda graph, _inputs: graph.forward,
    bw_compiler=without_operators,
    partition_fn=min_cut_rematerialization_partition,
)
hidden = torch.compile(model.hidden, backend=backend)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-9)
for _ in range(12):
    model(torch.randn(80, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
