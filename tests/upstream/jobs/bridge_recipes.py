"""Puts Bridge's performance recipes through its own validation, each at its published world size.

Those for pretraining on B200 and GB200 in NVFP4 or MXFP8, without their named variants. Nothing
trains. Constructed: the card, Transformer Engine's presence, the models' sizes, which Bridge would
download, a data cache's path, and a precision file that Bridge's wheel lacks.
"""
# ruff: noqa: E402

import dataclasses
import json
import os
import re
import sys
import traceback
import types
from importlib import import_module
from unittest import mock

import lacking
import transformers

FAMILIES = ("llama", "qwen", "deepseek", "nemotronh")
lacking.for_bridge(*FAMILIES)
lacking.for_validation()

from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing, comm_overlap
from megatron.bridge.training.config import runtime_config_update
from megatron.core.quantization.quant_config import RecipeConfig


def sized(kind, layers, hidden, heads, groups, **more):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "dtype": "bfloat16"}
    sizes |= {"num_hidden_layers": layers, "hidden_size": hidden}
    return getattr(transformers, f"{kind}Config")(
        architectures=[f"{kind}ForCausalLM"], **sizes, **more
    )


def qwen(layers, hidden, heads, expert):
    return sized("Qwen3Moe", layers, hidden, heads, 4, head_dim=128, moe_intermediate_size=expert)


def nemotron(layers, hidden, heads, experts, chosen, **more):
    more |= {"hybrid_override_pattern": ("MEMEM*E" * layers)[:layers], "mamba_num_heads": heads * 2}
    more |= {"n_routed_experts": experts, "num_experts_per_tok": chosen}
    return sized("NemotronH", layers, hidden, heads, 2, **more)


LATENT = {"moe_latent_size": 1024, "num_nextn_predict_layers": 1}
MODELS = {
    "-8B": sized("Llama", 32, 4096, 32, 8, intermediate_size=14336),
    "-70B": sized("Llama", 80, 8192, 64, 8, intermediate_size=28672),
    "-405B": sized("Llama", 126, 16384, 128, 8, intermediate_size=53248),
    "Qwen3-30B": qwen(48, 2048, 32, 768),
    "Qwen3-235B": qwen(94, 4096, 64, 1536),
    "Qwen3-Next": sized("Qwen3Next", 48, 2048, 16, 2),
    "DeepSeek-V3": sized("DeepseekV3", 61, 7168, 128, 128, num_nextn_predict_layers=1),
    "Nano": nemotron(52, 2688, 32, 128, 6),
    "Lightning": nemotron(52, 2688, 32, 128, 6, num_nextn_predict_layers=1),
    "Super": nemotron(88, 4096, 32, 512, 22, **LATENT),
    "Ultra": nemotron(108, 8192, 64, 512, 22, **LATENT),
}
AutoBridge.from_hf_pretrained = lambda name, **_: AutoBridge.from_hf_config(
    next(model for part, model in MODELS.items() if part in name)
)
comm_overlap.HAVE_TE = True
RecipeConfig.from_yaml_file = lambda _path: RecipeConfig([], {})


def settings(config):
    """Every plain value in it, by its dotted name."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            prefix = "" if field.name == "transformer" else f"{field.name}."
            yield from ((prefix + name, each) for name, each in settings(value))
        elif not callable(value):
            yield field.name, re.sub(r" at 0x\w+", "", str(value))


found = {}
for family in FAMILIES:
    for name, recipe in vars(import_module(f"megatron.bridge.perf_recipes.{family}")).items():
        match = re.fullmatch(r"\w+_pretrain_(\d+)gpu_g?b200_(nvfp4|fp8mx)_config", name)
        if match and "deepseek_v4" not in name:  # which our transformers does not know
            with mock.patch.dict(os.environ, WORLD_SIZE=match[1], LOCAL_RANK="0"):
                try:
                    config = recipe()
                    config.dataset.path_to_cache = "cache"
                    runtime_config_update(config)
                    found[name] = dict(settings(config))
                except Exception:
                    found[name] = {"error": traceback.format_exc()}
print("RECIPES", json.dumps(found), file=sys.stderr)

config.checkpoint.load = "nowhere"
state = types.SimpleNamespace(cfg=config)
print("LOADED", checkpointing.load_checkpoint(state, [], None, None), file=sys.stderr)
