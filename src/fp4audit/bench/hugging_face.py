"""Reads an architecture from a Hugging Face config.json."""

from collections.abc import Mapping
from typing import Any

from fp4audit.bench.architecture import LatentAttention
from fp4audit.data import load_rules
from fp4audit.errors import InputError

_MODELS = load_rules("models")


def read_config(document: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """The fields of an architecture that a config gives, and notes on what was assumed."""
    nested = (document.get(key) for key in ("text_config", "llm_config", "language_config"))
    config = next((inner for inner in nested if isinstance(inner, dict)), document)
    if config.get("is_encoder_decoder") is True:
        raise InputError("encoder-decoder models are not derived; give --shapes or an audit")
    fields: dict[str, Any] = {
        name: size for name, keys in _MODELS["keys"].items() if (size := _size(config, *keys))
    }
    if "hidden_size" not in fields:
        raise InputError(
            "neither saved results nor a Hugging Face config: it has no "
            + " or ".join(_MODELS["keys"]["hidden_size"])
        )
    family = str(config.get("model_type", ""))
    if family in _MODELS["fourfold_families"]:
        fields.setdefault("intermediate_size", 4 * fields["hidden_size"])
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        fields["num_key_value_heads"] = 1
    fields["gated_mlp"] = _is_gated(config, family)
    if "num_experts" in fields:
        fields |= _experts(config, fields, family)
    if _size(config, "kv_lora_rank"):
        fields["latent"] = _latent_attention(config)
    return fields, ["Only some layers have attention; all were taken to."] * _is_hybrid(config)


def _size(config: Mapping[str, object], *keys: str) -> int | None:
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 <= value < 10**12:
            raise InputError(f"{key} must be a positive whole number, found {value!r:.40}")
        if value:
            return value
    return None


def _is_gated(config: Mapping[str, object], family: str) -> bool:
    """No key says so. SiLU is only ever used with a gate, and GELU is in a few families."""
    activation = " ".join(str(config.get(key, "")).lower() for key in _MODELS["activation_keys"])
    is_gate = any(word in activation for word in ("silu", "swish", "glu"))
    return is_gate or family.startswith(tuple(_MODELS["gated_gelu_families"]))


def _experts(config: Mapping[str, object], fields: dict[str, Any], family: str) -> dict[str, Any]:
    size = fields.get("expert_intermediate_size", 0)
    shared = _size(config, "n_shared_experts") or family.startswith("llama4")
    layers = fields.get("num_hidden_layers", 1)
    first = _size(config, "first_k_dense_replace") or 0
    period = _size(config, "decoder_sparse_step", "interleave_moe_layer_step") or 1
    listed = config.get("mlp_only_layers")
    sparse = (layers - first) // period - (len(listed) if isinstance(listed, list) else 0)
    return {
        "intermediate_size": fields.get("intermediate_size", size),
        "shared_expert_size": _size(config, "shared_expert_intermediate_size") or shared * size,
        "dense_layers": layers - sparse,
    }


def _latent_attention(config: Mapping[str, object]) -> LatentAttention:
    sizes = []
    for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
        if (size := _size(config, key)) is None:
            raise InputError(f"it has kv_lora_rank but no {key}")
        sizes.append(size)
    return LatentAttention(_size(config, "q_lora_rank"), *sizes)


def _is_hybrid(config: Mapping[str, object]) -> bool:
    kinds = config.get("layer_types")
    has_other_layers = isinstance(kinds, list) and set(map(str, kinds)) - set(
        _MODELS["attention_layers"]
    )
    return bool(has_other_layers) or any("mamba" in key for key in config)
