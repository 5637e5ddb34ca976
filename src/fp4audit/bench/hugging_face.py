"""Reads an architecture from a Hugging Face config.json."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fp4audit import limits
from fp4audit.bench.architecture import LatentAttention, Mamba
from fp4audit.data import load_rules
from fp4audit.errors import InputError
from fp4audit.wording import some

_MODELS = load_rules("models")


class _Config(Mapping[str, object]):
    """Remembers which keys were asked for."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values
        self.unread = dict(values)

    def __getitem__(self, key: str) -> object:
        self.unread.pop(key, None)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_config(document: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """The fields of an architecture that a config gives, and notes on what was assumed."""
    nested = (document.get(key) for key in ("text_config", "llm_config", "language_config"))
    inner = next((each for each in nested if isinstance(each, dict)), None)
    config = _Config(inner or document)
    if inner:  # the other towers of a multimodal model
        config.unread |= {key: value for key, value in document.items() if isinstance(value, dict)}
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
    if config.get("multi_query_attention") is True:
        fields["num_key_value_heads"] = _size(config, "multi_query_group_num") or 1
    fields["gated_mlp"] = _is_gated(config, family)
    if "num_experts" in fields:
        fields |= _experts(config, fields, family)
    if _size(config, "kv_lora_rank"):
        fields["latent"] = _latent_attention(config)
    if family.startswith("nemotron_h") or "hybrid_override_pattern" in config:
        fields |= _single_purpose_layers(config)
    return fields, list(_assumptions(config, fields, family))


def _assumptions(config: _Config, fields: Mapping[str, object], family: str) -> Iterator[str]:
    if _is_hybrid(config) and "layer_kinds" not in fields:
        yield "Only some layers have attention; all were taken to."
    if "num_experts" in fields and "experts_per_token" not in fields:
        yield "Each token was taken to go to one expert; give --experts-per-token."
    has_activation = any(config.get(key) for key in _MODELS["activation_keys"])
    if not (has_activation or fields["gated_mlp"] or family in _MODELS["fourfold_families"]):
        yield "No activation is named, so the MLP was taken to have no gate; see --gated-mlp."
    matters, harmless = (
        re.compile(_MODELS[name], re.VERBOSE) for name in ("may_change_gemms", "changes_no_gemm")
    )
    known = {key for keys in _MODELS["keys"].values() for key in keys}
    if unread := [
        key
        for key, value in config.unread.items()
        if value and key not in known and matters.search(key) and not harmless.search(key)
    ]:
        yield (
            f"These keys may change the GEMMs, and were not read: {some(unread, 12)}. "
            "An audit of the job has its exact shapes."
        )


def _single_purpose_layers(config: _Config) -> dict[str, object]:
    """Reads Nemotron-H's layers, which are each one of Mamba, attention, an MLP or experts."""
    keys = ("hybrid_override_pattern", "layers_block_type", "layer_types")
    listed = next(filter(None, [config.get(key) for key in keys]), None)
    if not isinstance(listed, str | list):
        raise InputError(f"it has no {' or '.join(keys[:2])} that lists its layers")
    if unknown := [str(kind) for kind in listed if str(kind) not in _MODELS["layer_kinds"]]:
        raise InputError(f"it lists layers of an unknown kind: {some(unknown):.80}")
    kinds = tuple(_MODELS["layer_kinds"][kind] for kind in listed)
    fields: dict[str, object] = {"layer_kinds": kinds, "num_hidden_layers": len(kinds)}
    config.unread.pop("expand", None)  # the heads and their size say the same
    if "mamba" in kinds:
        keys_of_mamba = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
        fields["mamba"] = Mamba(*_required(config, "Mamba layers", *keys_of_mamba))
    return fields


def _size(config: Mapping[str, object], *keys: str) -> int | None:
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < 0:
            raise InputError(f"{key} must be a positive whole number, found {value!r:.40}")
        limits.require_at_most(value, limits.BENCH_SIZE, key)
        if value:
            return value
    return None


def _is_gated(config: Mapping[str, object], family: str) -> bool:
    """Guesses whether the MLP has a gate: always with SiLU, and with GELU in a few families."""
    activation = " ".join(str(config.get(key, "")).lower() for key in _MODELS["activation_keys"])
    is_gate = any(word in activation for word in ("silu", "swish", "glu"))
    return is_gate or family.startswith(tuple(_MODELS["gated_gelu_families"]))


def _experts(config: _Config, fields: dict[str, Any], family: str) -> dict[str, Any]:
    size = fields.get("expert_intermediate_size", 0)
    shared = _size(config, "n_shared_experts", "moe_num_shared_experts", "num_shared_experts")
    shared = shared or (1 if family.startswith("llama4") else 0)
    shared_size = _size(
        config, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
    )
    layers = fields.get("num_hidden_layers", 1)
    first = _size(config, "first_k_dense_replace", "moe_layer_start_index") or 0
    last = config.get("moe_layer_end_index")  # -1 stands for the model's last layer
    end = min(last + 1, layers) if isinstance(last, int) and last >= 0 else layers
    periods = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
    period = _size(config, *periods) or 1
    if config.unread.get("moe_layer_freq") == 1:  # families differ on what other values mean
        del config.unread["moe_layer_freq"]
    listed = config.get("mlp_only_layers")
    sparse = max(end - first, 0) // period - (len(listed) if isinstance(listed, list) else 0)
    return {
        "intermediate_size": fields.get("intermediate_size", size),
        "shared_expert_size": shared_size or shared * size,
        "dense_layers": layers - max(sparse, 0),
    }


def _latent_attention(config: Mapping[str, object]) -> LatentAttention:
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return LatentAttention(_size(config, "q_lora_rank"), *_required(config, keys[0], *keys))


def _required(config: Mapping[str, object], part: str, *keys: str) -> Iterator[int]:
    for key in keys:
        if (size := _size(config, key)) is None:
            raise InputError(f"it has {part} but no {key}")
        yield size


def _is_hybrid(config: Mapping[str, object]) -> bool:
    kinds = config.get("layer_types")
    has_other_layers = isinstance(kinds, list) and set(map(str, kinds)) - set(
        _MODELS["attention_layers"]
    )
    return bool(has_other_layers) or any("mamba" in key for key in config)
