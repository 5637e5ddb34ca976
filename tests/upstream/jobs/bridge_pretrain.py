"""Trains one of Bridge's performance recipes with Bridge's own `pretrain`, cut to fit one GPU.

    fp4audit check bridge_pretrain.py qwen3_30b_a3b_pretrain_8gpu_gb200_nvfp4 --fp8
    fp4audit check --rehearse 0/64 bridge_pretrain.py llama3_70b_pretrain_64gpu_h100_fp8cs --shipped

A cut recipe that has tensor parallelism gives it all the ranks that were started. Constructed: the
models' sizes, the tokenizer, and the kernels in plain_kernels.py.
"""
# ruff: noqa: E402

import argparse
import ast
import os
from importlib import import_module
from operator import attrgetter

import lacking
import plain_kernels
import torch
import wrong_scale
from bridge_models import FAMILIES, replace_downloads

plain_kernels.install()
lacking.for_bridge(*FAMILIES)

from megatron.bridge.training import initialize
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.mixed_precision import get_mixed_precision_config
from megatron.bridge.training.pretrain import pretrain
from megatron.core.utils import unwrap_model

VOCABULARY = 2048


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("recipe", help="its name in megatron.bridge.perf_recipes, without _config")
    add("--shipped", action="store_true", help="do not cut it, for a rehearsal")
    add("--fp8", action="store_true", help="use FP8 with current scaling, which Hopper has")
    add("--fault", metavar="LAYER", help="give this layer's Fprop twice its input's scale")
    add("--set", metavar="FIELD=VALUE", action="append", default=[], help="as model.num_layers=4")
    return parser.parse_args(arguments)


def configure(options):
    config = shipped(options.recipe)
    if options.fp8:
        config.mixed_precision = get_mixed_precision_config("bf16_with_fp8_current_scaling_mixed")
        # As in the performance recipes that have this format.
        assign(config.mixed_precision, first_last_layers_bf16=False, grad_reduce_in_fp32=False)
    if not options.shipped:
        cut(config)
    for setting in options.set:
        path, value = setting.split("=", 1)
        owner, name = path.rsplit(".", 1)
        assign(attrgetter(owner)(config), **{name: ast.literal_eval(value)})
    return config


def shipped(name):
    replace_downloads()
    families = [import_module(f"megatron.bridge.perf_recipes.{family}") for family in FAMILIES]
    recipes = {key: value for family in families for key, value in vars(family).items()}
    if f"{name}_config" not in recipes:
        raise SystemExit(f"Bridge has no recipe {name} for {', '.join(FAMILIES)}")
    config = recipes[f"{name}_config"]()
    if config.tokenizer.tokenizer_type != "NullTokenizer":  # it would be downloaded
        assign(config.tokenizer, tokenizer_type="NullTokenizer", tokenizer_model=None)
        config.tokenizer.vocab_size = config.model.vocab_size or 2**17
    return config


def cut(config):
    is_on_stand_in = os.environ.get("NVTE_PLUGIN") == "blackwell"
    width = 512 if is_on_stand_in else 1024  # its GEMMs are slow
    model, ranks = config.model, int(os.environ.get("WORLD_SIZE", 1))
    cut_layers(model, width)
    cut_parallelism(model, ranks)
    if model.num_moe_experts:
        cut_experts(model, width)
    model.seq_length = config.dataset.seq_length = width
    model.vocab_size = config.tokenizer.vocab_size = VOCABULARY
    replicas = ranks // model.tensor_model_parallel_size
    assign(config.train, micro_batch_size=1, global_batch_size=2 * replicas)
    assign(config.dataset, num_workers=0, persistent_workers=False)
    assign(config.checkpoint, save=None, load=None)
    if config.comm_overlap:
        assign(config.comm_overlap, tp_comm_overlap=False, overlap_moe_expert_parallel_comm=False)
        config.comm_overlap.delay_wgrad_compute = False
    if is_on_stand_in:  # it cannot gather quantized parameters
        assign(config.mixed_precision, fp8_param_gather=False, fp4_param_gather=False)
        config.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag = False


def cut_layers(model, width):
    """Every GEMM keeps sizes that suit each format."""
    assign(model, num_layers=2, hidden_size=width, ffn_hidden_size=3 * width)
    assign(model, num_attention_heads=width // 128, num_query_groups=2)
    model.make_vocab_size_divisible_by = 128
    if model.multi_latent_attention:
        assign(model, q_lora_rank=512, kv_lora_rank=512 - model.qk_pos_emb_head_dim)
        model.num_query_groups = model.num_attention_heads
    if model.is_hybrid_model:
        assign(model, num_layers=4, hybrid_layer_pattern="ME*E")
        assign(model, mamba_num_heads=128, mamba_head_dim=8)
        assign(model, mamba_num_groups=8, mamba_state_dim=8)


def cut_parallelism(model, ranks):
    size = ranks if model.tensor_model_parallel_size > 1 else 1
    model.tensor_model_parallel_size = size
    model.sequence_parallel &= size > 1
    assign(model, pipeline_model_parallel_size=1, virtual_pipeline_model_parallel_size=None)
    assign(model, pipeline_model_parallel_layout=None, context_parallel_size=1)
    model.expert_model_parallel_size = 1


def cut_experts(model, width):
    assign(model, num_moe_experts=8, moe_router_topk=2, moe_ffn_hidden_size=width // 2)
    assign(model, moe_token_dispatcher_type="alltoall", moe_flex_dispatcher_backend=None)
    if model.moe_shared_expert_intermediate_size:
        model.moe_shared_expert_intermediate_size = width
    if (model.moe_router_num_groups or 1) > 1:
        assign(model, moe_router_num_groups=2, moe_router_group_topk=1)
    if isinstance(model.moe_layer_freq, list):
        model.moe_layer_freq = [model.moe_layer_freq[0]] + [1] * (model.num_layers - 1)


def assign(owner, **values):
    for name, value in values.items():
        getattr(owner, name)  # a field that Bridge has renamed must not be set in silence
        setattr(owner, name, value)


def main():
    options = parse()
    # A lone rank takes any free port, so that jobs can run side by side.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "0")
    # Megatron-Core's wheel has these helpers compiled, and no Makefile.
    initialize.compile_helpers = lambda: None
    if not options.shipped:
        torch.compiler.set_stance("force_eager")  # compiling takes longer than the whole job

    def plant(context):
        wrong_scale.plant(unwrap_model(context.model[0]).get_submodule(options.fault))

    callbacks = CallbackManager()
    if options.fault:
        callbacks.register("on_train_start", plant)
    pretrain(configure(options), forward_step, callbacks)


if __name__ == "__main__":
    main()
