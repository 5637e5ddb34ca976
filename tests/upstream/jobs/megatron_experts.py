"""Megatron-LM's parser and validation, then Megatron-Core's expert layer as they configure it.

Constructed: the card, its streams, and the loop. Without Transformer Engine, the layer is built in
high precision whatever was asked. The arguments are Megatron's.
"""

import contextlib
import json
import sys
from unittest import mock

import lacking
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.moe import token_dispatcher
from megatron.training.argument_utils import core_transformer_config_from_args
from megatron.training.arguments import parse_and_validate_args

lacking.for_validation()
args = parse_and_validate_args()
config = core_transformer_config_from_args(args)
print("CONFIG", json.dumps(vars(config), default=str), file=sys.stderr)

torch.compiler.set_stance("force_eager")
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
    tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
)
type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(
    args.tensor_model_parallel_size,
    expert_model_parallel_size=args.expert_model_parallel_size,
    expert_tensor_parallel_size=1,
)
config.fp8, config.use_transformer_engine_op_fuser = None, False
spec = get_moe_module_spec(use_te=False, num_experts=args.num_experts)
layer = spec(config=config, layer_number=1)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
for _ in range(100):
    tokens = torch.randn(256, 1, args.hidden_size, dtype=config.params_dtype, requires_grad=True)
    layer(tokens)[0].square().mean().backward()
    optimizer.step()
