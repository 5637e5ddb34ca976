"""The framework that ran a job, so that advice can be given in its terms."""

import re
from functools import cached_property

from fp4audit.audit.model import Audit
from fp4audit.data import load_rules

MEGATRON, TORCHTITAN, TORCHAO = "megatron", "torchtitan", "torchao"
_MEGATRON_TYPES = re.compile(r"ParallelLinear$|^TE\w*Linear$")


class Stack:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.options = {option.name: option.value for option in audit.options}

    @cached_property
    def framework(self) -> str | None:
        run, layers = self._audit.run, self._audit.layers
        types = {layer.type or "" for layer in layers}
        if "megatron.core" in run.versions and any(map(_MEGATRON_TYPES.search, types)):
            return MEGATRON
        if TORCHTITAN in run.versions or re.search(r"-m torchtitan\b", run.command or ""):
            return TORCHTITAN
        is_converted = any(layer.converted and not layer.quantized_weight for layer in layers)
        # Its filter may leave out every layer. A framework that asks for TE's brings a recipe.
        origins = {request.origin for request in self._audit.requests}
        is_asked = TORCHAO in run.versions and origins == {"framework"}
        return TORCHAO if is_converted or is_asked else None

    @cached_property
    def has_eager_casts(self) -> bool:
        """torchao's casts are strings of ordinary kernels until a compiler fuses them."""
        casts = [kernel.name for kernel in self._audit.kernels if kernel.role == "quantization"]
        is_torchao = self.framework in (TORCHAO, TORCHTITAN)
        return is_torchao and bool(casts) and not any(name.startswith("triton_") for name in casts)

    @cached_property
    def idle_topic(self) -> str:
        """The topic whose advice fits this job's idle time."""
        if self.has_eager_casts:
            return "eager-casts"
        return "host-with-graphs" if any(gemm.captured for gemm in self._audit.gemms) else "host"

    def words(self, topic: str, file: str = "causes") -> dict[str, str]:
        """A topic's `text`, `fix` and `brief_fix` in a file of `rules/`, for this framework."""
        words = load_rules(file)[topic]
        own = words.get(self.framework, {})
        if self.options.get("torchtitan.settings") == "config":
            own = own | words.get("torchtitan-config", {})
        words = {**words, **own}
        parts = [words["fix"]] if isinstance(words["fix"], str) else words["fix"]
        return words | {"fix": "; ".join(parts), "brief_fix": parts[0]}
