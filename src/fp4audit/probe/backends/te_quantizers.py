"""Which parts of the NVFP4 pretraining recipe a GEMM's quantizers leave out.

A recipe's flags are no witness: they are read once, and a custom recipe has none.
"""

from typing import Any

from ..events import HADAMARD, STOCHASTIC, WEIGHTS_2D
from .formats import Parts

_FLAGS = {
    HADAMARD: "with_rht",
    STOCHASTIC: "stochastic_rounding",
    WEIGHTS_2D: "with_2d_quantization",
}
# For each layout, what its two operands are and should have.
_WANTED = {
    "TN": (("weight", {WEIGHTS_2D}), ("input", set())),
    "NN": (("weight", {WEIGHTS_2D}), ("gradient", {STOCHASTIC})),
    "NT": (("input", {HADAMARD}), ("gradient", {HADAMARD, STOCHASTIC})),
}
_SLOTS = {"input": ("forward", 0), "weight": ("forward", 1), "gradient": ("backward", 0)}


def parts_of(quantizer: Any) -> Parts:
    if not hasattr(quantizer, _FLAGS[HADAMARD]):
        return None
    return frozenset(part for part, flag in _FLAGS.items() if getattr(quantizer, flag, False))


def lacking(layout: str, *operands: Parts) -> str | None:
    """Separated by spaces. None if a quantizer that matters is unknown."""
    missing: set[str] = set()
    for (_, wanted), parts in zip(_WANTED[layout], operands, strict=True):
        if wanted and parts is None:
            return None
        missing.update(part for part in wanted if part not in (parts or ()))
    return " ".join(sorted(missing))


def lacking_in_operation(layout: str, operation: Any) -> str | None:
    """For bare buffers, as cuDNN is given them, by the quantizers of the te.ops layer."""
    if not hasattr(operation, "get_quantizer"):
        return None
    quantizers = (operation.get_quantizer(*_SLOTS[role]) for role, _ in _WANTED[layout])
    return lacking(layout, *map(parts_of, quantizers))
