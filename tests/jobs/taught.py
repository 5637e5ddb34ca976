"""A student and a frozen teacher of the same shapes. The argument says what is compiled."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def model():
    return nn.Sequential(nn.Linear(64, 192), nn.Tanh(), nn.Linear(192, 64), nn.Linear(64, 64))


class Distiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = model(), model().requires_grad_(False).eval()

    def difference(self, output, x):
        return output * self.teacher(x) if "together" in sys.argv else output - self.teacher(x)

    def learn(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in sys.argv):
            return self.student(x)

    def forward(self, x):
        if "together" in sys.argv:
            return checkpoint(self.compare, x, use_reentrant=False)
        return self.compare(x)

    def compare(self, x):
        is_recomputed = "recomputed" in sys.argv
        output = checkpoint(self.learn, x, use_reentrant=False) if is_recomputed else self.learn(x)
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in sys.argv):
            return self.difference(output, x)


distiller = Distiller()
optimizer = torch.optim.SGD(distiller.student.parameters(), lr=0.01)
if sys.argv[1] == "teacher":
    distiller.difference = torch.compile(distiller.difference, backend="aot_eager")
else:
    distiller = torch.compile(distiller, backend="aot_eager")
for _ in range(12):
    distiller(torch.randn(80, 64)).square().mean().backward()
    optimizer.step()
