"""Constructed: a model whose config lists its blocks' precisions. PLAN RECIPE [OVERRIDE]..."""

import sys
from types import SimpleNamespace

import torch


class Encoder(torch.nn.Module):
    def __init__(self, plan, recipe):
        super().__init__()
        self.config = SimpleNamespace(layer_precision=plan)
        self._fp8_recipe = type(recipe, (), {})()
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(32, 32)) for _ in plan
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


model = Encoder([None if each == "-" else each for each in sys.argv[1].split(",")], sys.argv[2])
for _ in range(20):
    model(torch.randn(16, 32)).square().mean().backward()
