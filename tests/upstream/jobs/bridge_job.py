"""Bridge's `pretrain` of Megatron-Core's GPT, with one layer of multi-token prediction.

Constructed: the set-up and the loop, which need a GPU. Without Transformer Engine, every layer
runs in high precision whatever was asked. The arguments are the name of one of Bridge's precisions,
then overrides.
"""
# ruff: noqa: E402

import contextlib
import json
import sys
import types

import lacking
import torch

lacking.for_bridge()

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import pretrain
from megatron.bridge.training.mixed_precision import get_mixed_precision_config
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe
from megatron.core.transformer import multi_token_prediction

multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()

config = types.SimpleNamespace(
    mixed_precision=get_mixed_precision_config(sys.argv[1]),
    model=GPTModelProvider(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=2,
        mtp_num_layers=1,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        cross_entropy_loss_fusion=False,
    ),
    dataset=None,
    validation=types.SimpleNamespace(skip_train=False),
    train=types.SimpleNamespace(train_iters=100, fail_at=None, resumes_at=0),
)
config.model.finalize()
for override in sys.argv[2:]:
    part, name, value = override.replace("=", ".").split(".")
    is_json = value.isdigit() or value in ("true", "null")
    setattr(getattr(config, part), name, json.loads(value) if is_json else value)
if name := config.model.quant_recipe:
    config.model.quant_recipe = load_quantization_recipe(f"{name}.yaml")
config.mixed_precision.bf16, config.mixed_precision.params_dtype = False, torch.float32
config.mixed_precision.setup(config.model)


def setup(state, *_, **__):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    spec = get_gpt_layer_local_spec()
    mtp = get_gpt_mtp_block_spec(config.model, spec, use_transformer_engine=False)
    model = GPTModel(config.model, spec, 384, 32, mtp_block_spec=mtp)
    for path, _module in model.named_modules():
        if get_quant_config_or_none(path, config.model.quant_recipe):
            print("matched", path, file=sys.stderr)
    state.train_state.do_train = True
    unused = ["scheduler", "checkpoint_manager", "pg_collection"]
    unused += [f"{kind}_data_iterator" for kind in ("train", "valid", "test")]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return types.SimpleNamespace(
        state=state, model=model, optimizer=optimizer, **dict.fromkeys(unused)
    )


def train(_forward_step, model, optimizer, *_, **__):
    tokens, positions = torch.randint(384, (4, 32)), torch.arange(32).expand(4, 32)
    mask = torch.ones(1, 1, 32, 32).triu(1).bool()
    for step in range(config.train.train_iters):
        state.train_state.step = config.train.resumes_at + step
        assert step != config.train.fail_at, "a fault of the job's own"
        model(tokens, positions, mask, labels=tokens).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


torch.distributed.distributed_c10d._abort_process_group = lambda: print("ABORTED", file=sys.stderr)
pretrain.setup, pretrain.train, pretrain.get_dataset_provider = setup, train, lambda _: None
pretrain._finish_train = lambda *_: None
state = pretrain.GlobalState()
state._cfg = config
pretrain._pretrain(state, None)
