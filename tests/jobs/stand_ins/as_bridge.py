"""Constructed: a job under a loop that, like Bridge's, takes any exception for a failure."""

import sys

import torch
from megatron.bridge.training import pretrain
from megatron.core.transformer.transformer_config import TransformerConfig

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
model.config = TransformerConfig(fp8_recipe="tensorwise")


def train():
    for step in range(100):
        assert step < 2 or "fail" not in sys.argv
        model(torch.randn(32, 64)).square().mean().backward()


pretrain.run(train)
