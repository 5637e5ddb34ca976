"""Constructed: torchtitan's converters import torchao, which is when the probe looks for them."""
