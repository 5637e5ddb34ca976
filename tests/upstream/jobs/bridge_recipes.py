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
from bridge_models import FAMILIES, replace_downloads

lacking.for_bridge(*FAMILIES)
lacking.for_validation()

from megatron.bridge.training import checkpointing, comm_overlap
from megatron.bridge.training.config import runtime_config_update
from megatron.core.quantization.quant_config import RecipeConfig

replace_downloads()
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
