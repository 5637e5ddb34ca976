"""Why a GEMM ran above its requested precision. `rules/causes.toml` has the words."""

from fp4audit.audit.model import Gemm, Layer
from fp4audit.precision import is_low

_STATES = ("outside", "disabled", "calibrating", "positional-recipe", "default-recipe")


def cause_of(gemm: Gemm, layer: Layer | None) -> str:
    if gemm.backend == "emulated" or (layer and layer.emulated):
        return "emulated"
    if gemm.backend == "torch":
        is_converted = layer and layer.converted and not layer.quantized_weight
        return "converted-otherwise" if is_converted or is_low(gemm.executed) else "never-converted"
    if gemm.backward_override and gemm.pass_ in ("dgrad", "wgrad"):
        return "backward-override"
    if gemm.recomputed and gemm.autocast == "outside":
        return "recomputed"
    if gemm.captured and gemm.autocast in ("outside", "disabled"):
        return "captured"
    if gemm.autocast in _STATES:
        return gemm.autocast
    return "replaced" if is_low(gemm.executed) else "unquantized"
