"""What the frameworks that convert a model leave out by themselves."""

import torch

from ..events import Layer
from ..layers.naming import Placement

_ALIGNMENT = 16


def leaves_out_misaligned(framework: str, layer: Layer, placement: Placement) -> None:
    module = placement.chain[-1]
    is_plain = isinstance(module, torch.nn.Linear) and not layer.converted
    if is_plain and (module.in_features % _ALIGNMENT or module.out_features % _ALIGNMENT):
        layer.declared = "bf16"
        layer.declared_by = f"{framework}, as a size is no multiple of {_ALIGNMENT}"
