"""One layer multiplies without a matmul operator, as a kernel of the user's own would."""

from collections import OrderedDict

import torch
from torch import nn


class Bypass(nn.Linear):
    def forward(self, x):
        return (x.unsqueeze(-2) * self.weight).sum(-1)


class Joined(nn.ModuleList):
    def forward(self, x):
        return x @ torch.cat([part.weight for part in self]).t()


layers = OrderedDict(
    embed=nn.Embedding(128, 128),
    joined=Joined([nn.Linear(128, 128), nn.Linear(128, 128)]),
    bypass=Bypass(256, 128),
    plain=nn.Linear(128, 128),
    narrow=Bypass(128, 4),
)
model = nn.Sequential(layers)
while True:
    model(torch.randint(128, (16,))).square().mean().backward()
