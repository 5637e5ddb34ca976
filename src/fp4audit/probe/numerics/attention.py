"""Works out one head of Transformer Engine's FP8 attention again, for a few queries.

The exact operands are those that the kernel is given. Its backward pass is judged by the queries'
gradient.
"""

import inspect
import sys
from functools import partial
from typing import Any

import torch

from ..backends.te_storage import read_operand, storage_of
from ..hooks import Hooks
from ..instruments.gemms import Gemms
from ..layers.callers import called_from, callers
from ..layers.owners import PRODUCT, Layer
from ..operands.tap import Tap
from ..patching import FAILED, After
from .comparison import Figures, against_exact, distance
from .emulation import DTYPES, Scheme, quantize
from .results import Pass
from .samples import INPUT, masked, spread
from .worst_calls import lasting_copy

_UNWINDOWED = ((-1, -1), (-1, 0))


class Attention:
    """Judges the first call of each layer's pass."""

    def __init__(self, gemms: Gemms, tap: Tap) -> None:
        self._gemms, self._tap = gemms, tap
        self._figures: dict[Pass, Figures | None] = {}  # None for a kind that is not worked out
        self._of_queries: dict[int, Layer] = {}  # by their address

    def observe(self, hooks: Hooks) -> None:
        module = sys.modules["transformer_engine.pytorch.cpp_extensions.fused_attn"]
        for name, pass_ in (("fused_attn_fwd", "fprop"), ("fused_attn_bwd", "dgrad")):
            before = partial(self._called, inspect.signature(getattr(module, name)), pass_)
            hooks.observe(module, name, before, everywhere=True)

    def take(self) -> dict[Pass, Figures | None]:
        taken, self._figures, self._of_queries = self._figures, {}, {}
        return taken

    def _called(self, signature: Any, pass_: str, /, *args: Any, **options: Any) -> After | None:
        bound = signature.bind(*args, **options)
        bound.apply_defaults()
        given = dict(bound.arguments)
        if not storage_of(given["q"]):
            return None
        # Under context parallelism, a call has only some of the keys.
        given["is_plain"] = _is_plain(given) and not called_from("attn_forward_func_with_cp")
        layer = None
        if pass_ == "fprop" and (module := callers(up_to_module=True).module) is not None:
            layer = self._gemms.layers.get(PRODUCT, module, "", 0, 0)
        return self._tap.pass_on(self._before, layer, pass_, given)

    def _before(self, layer: Layer | None, pass_: str, given: dict[str, Any]) -> After | None:
        if given["is_plain"] and layer:
            self._of_queries[given["q"]._data.data_ptr()] = layer
        elif given["is_plain"]:
            layer = self._of_queries.get(given["q"]._data.data_ptr())
        if layer is None or (key := (layer, pass_)) in self._figures or not self._tap.consumer:
            return None
        self._figures[key] = None

        def judge(result: Any) -> None:
            if result is not FAILED and given["is_plain"]:
                work = _forward if pass_ == "fprop" else _backward
                self._figures[key] = lasting_copy(work(given, result[0]))

        return partial(self._tap.quietly, judge)


def _is_plain(given: dict[str, Any]) -> bool:
    q, k = given["q"], given["k"]
    return (
        getattr(q, "_data", None) is not None
        and given["qkv_layout"][:2] in ("bs", "sb")
        and given["attn_mask_type"] in ("causal", "no_mask", "padding_causal", "padding")
        and tuple(given["window_size"]) in _UNWINDOWED
        and (given["attn_bias_type"], given["dropout"]) == ("no_bias", 0)
        and given.get("softmax_type", "vanilla") == "vanilla"
        and q._data.shape[:2] == k._data.shape[:2]
    )


def _forward(given: dict[str, Any], output: Any) -> Figures:
    index, weights = _weights(given)
    values = _head(given, given["v"], "kv")
    emulated = _as_written(_cast(weights, "e4m3") @ values, output)
    exact = weights @ values
    return against_exact(_head(given, output)[index], exact, distance(emulated, exact))


def _backward(given: dict[str, Any], of_queries: Any) -> Figures:
    index, weights = _weights(given)
    keys, values = (_head(given, given[x], "kv") for x in ("k", "v"))
    output, gradient = (_head(given, given[x])[index] for x in ("o", "d_o"))
    of_scores = weights * (gradient @ values.T - (gradient * output).sum(1, keepdim=True))
    of_scores *= _scale(given)
    element = read_operand(given["d_o"]).format.element
    emulated = _as_written(_cast(of_scores, element) @ keys, of_queries)
    exact = of_scores @ keys
    return against_exact(_head(given, of_queries)[index], exact, distance(emulated, exact))


def _weights(given: dict[str, Any]) -> tuple[Any, Any]:
    """The sampled queries, and the softmax of their scores."""
    queries, keys = _head(given, given["q"]), _head(given, given["k"], "kv")
    index = spread(len(queries), INPUT, 1, queries.device) * _length(given, "q") // len(queries)
    places = torch.arange(len(keys), device=keys.device)
    is_hidden = places >= _length(given, "kv")
    if "causal" in given["attn_mask_type"]:
        is_hidden = is_hidden | (places > index[:, None])
    scores = queries[index] @ keys.T * _scale(given)
    return index, scores.masked_fill_(is_hidden, -torch.inf).softmax(1)


def _length(given: dict[str, Any], side: str) -> Any:
    """Of the last sequence, without its padding."""
    if "padding" in given["attn_mask_type"]:
        return given[f"cu_seqlens_{side}"].diff()[-1]
    return given["q"]._data.shape[given["qkv_layout"].index("s")]


def _scale(given: dict[str, Any]) -> float:
    return float(given["attn_scale"] or given["q"]._data.shape[-1] ** -0.5)


def _head(given: dict[str, Any], tensor: Any, side: str = "q") -> Any:
    """The last head of the last sequence, which grouped queries share with their keys."""
    data = tensor._data if storage_of(tensor) else tensor
    data = data.view(*given["q"]._data.shape[:2], -1, data.shape[-1]) if data.dim() < 4 else data
    head = data[-1, :, -1] if given["qkv_layout"].startswith("b") else data[:, -1, -1]
    if storage_of(tensor):
        head = head.view(DTYPES[read_operand(tensor).format.element]).float() * tensor._scale_inv
    is_data = torch.arange(len(head), device=head.device) < _length(given, side)
    return masked(head.float(), is_data[:, None])


def _as_written(values: Any, output: Any) -> Any:
    return _cast(values, read_operand(output).format.element) if storage_of(output) else values


def _cast(values: Any, element: str) -> Any:
    return quantize(values, Scheme(element)).dequantize()
