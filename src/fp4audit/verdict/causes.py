"""Why a GEMM ran above its requested precision. `rules/causes.toml` has the words."""

from fp4audit.audit.model import Gemm, Layer
from fp4audit.precision import is_low
from fp4audit.verdict.stack import Stack

_STATES = ("outside", "disabled", "calibrating", "positional-recipe", "default-recipe")


def cause_of(gemm: Gemm, layer: Layer | None, stack: Stack) -> str:
    if gemm.backend == "emulated" or (layer and layer.emulated):
        return "emulated"
    if gemm.backend == "triton":
        return "own-kernel"
    if gemm.backend == "torch":
        return _of_plain_layer(gemm, layer, stack)
    if gemm.backward_override and gemm.pass_ in ("dgrad", "wgrad"):
        return "backward-override"
    if gemm.autocast in ("outside", "disabled") and (cause := _of_no_recipe(gemm, layer)):
        return cause
    if gemm.autocast in _STATES:
        return gemm.autocast
    return "replaced" if is_low(gemm.executed) else "unquantized"


def _of_plain_layer(gemm: Gemm, layer: Layer | None, stack: Stack) -> str:
    if is_low(gemm.executed) or (layer and layer.converted and not layer.quantized_weight):
        return "converted-otherwise"
    if gemm.since_step and layer and layer.type != "nn.Linear":
        return "stopped-in-eval-mode" if gemm.evaluating else "stopped"
    if gemm.groups > 1 and stack.frameworks:
        return "stacked-experts"
    filter_ = stack.terms.filter
    if entries := _filter_entries(stack):
        if any(entry in (gemm.module or "") for entry in entries):
            return "filtered"
        return "auto-filtered" if filter_.automatic in entries else "never-converted"
    return "not-selected" if stack.options.get(filter_.including) else "never-converted"


def _of_no_recipe(gemm: Gemm, layer: Layer | None) -> str | None:
    if layer and layer.unconfigured:
        return "no-format"
    if gemm.recomputed and gemm.autocast == "outside":
        return "recomputed"
    if gemm.captured:
        return "captured"
    return "eval-mode" if gemm.evaluating else None


def filter_without(stack: Stack, modules: tuple[str, ...]) -> str:
    """The framework's filter, less the entries that leave out any of these layers."""
    filter_ = stack.terms.filter
    kept = [
        entry
        for entry in _filter_entries(stack)
        if entry != filter_.automatic and not any(entry in each for each in modules)
    ]
    return ",".join(map(filter_.entry.format, kept or [filter_.least]))


def _filter_entries(stack: Stack) -> list[str]:
    listed = stack.options.get(stack.terms.filter.excluding)
    return listed.split(",") if listed else []
