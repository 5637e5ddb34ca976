"""The linear layers of one of torchtitan's recipes, as its own converters leave them.

Constructed: the loop, and the layers' arithmetic, which needs Blackwell. Every layer runs in high
precision whatever was asked. The arguments are a family of models, a recipe, and its arguments.
"""
# ruff: noqa: E402

import importlib
import json
import sys

import lacking
import torch

lacking.for_torchtitan()

from torchtitan.config.transform import quantization
from torchtitan.models.common.linear import GroupedLinear, Linear

quantization.has_cuda_capability = lambda *_: True
family, recipe, *arguments = sys.argv[1:]
recipes = importlib.import_module(f"torchtitan_recipes.tests.models.{family}")
if recipe == "mistyped":
    converters = [
        quantization.NVFP4LinearConverter.Config(fqns=["feedforward"]),
        quantization.MXFP8LinearConverter.Config(fqns=["feed_forward"]),
    ]
    config = recipes.llama3_debugmodel().model
    for converter in converters:
        config = converter.build().convert(config)
else:
    config = getattr(recipes, recipe)(*map(json.loads, arguments)).model
with torch.device("meta"):
    model = config.build()


def forward(layer):
    if isinstance(layer, GroupedLinear):
        return (
            torch.randn(len(layer.weight), 256, layer.in_features) @ layer.weight.flatten(1, -2).mT
        )
    return torch.randn(256, layer.in_features) @ layer.weight.flatten(0, -2).T


layers = [each for each in model.modules() if isinstance(each, Linear | GroupedLinear)]
for layer in layers:
    layer.weight = torch.nn.Parameter(torch.randn(layer.weight.shape))
    type(layer).forward = forward
optimizer = torch.optim.SGD([layer.weight for layer in layers], lr=0.01)
for _ in range(2):
    sum(layer().mean() for layer in layers).backward()
    optimizer.step()
