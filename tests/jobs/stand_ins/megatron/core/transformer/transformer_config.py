"""Constructed: the few settings of Megatron's config that the probe reads."""

import types


class TransformerConfig(types.SimpleNamespace):
    fp8 = None
    fp8_recipe = "delayed"
