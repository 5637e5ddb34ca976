"""Constructed: the names by which the probe knows torchtitan's NVFP4 recipes."""

from torch import nn


class NVFP4Linear(nn.Linear):
    pass


class NVFP4LinearConverter:
    def __init__(self, config):
        self.config = config


def nvfp4_bf16_tail_fqns(blocks, _share):
    return [f"layers.{number}." for number in range(blocks - 1)]
