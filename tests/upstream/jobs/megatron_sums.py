"""FP8 layers in Megatron-Core's gradient buffers, with their reduction overlapped, on the CPU.

Constructed: the card, its streams, the loop and the master weights.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lacking  # noqa: F401
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

sys.path.append(str(Path(__file__).parents[2] / "jobs"))
from fp8 import WIDTH, Linear

torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
layers = torch.nn.Sequential()
for kind in ("plain", "zeroed", "last"):
    layers.add_module(kind, Linear())
buffers = DistributedDataParallelConfig(
    grad_reduce_in_fp32=True, overlap_grad_reduce=True, bucket_size=WIDTH * WIDTH
)
config = TransformerConfig(num_layers=1, hidden_size=WIDTH, num_attention_heads=1)
model = DistributedDataParallel(config, buffers, layers)
masters = {weight: weight.detach().float() for weight in layers.parameters()}
optimizer = torch.optim.AdamW(masters.values(), 1e-3)
torch.manual_seed(1 + torch.distributed.get_rank())
for _ in range(12):
    model.zero_grad_buffer()
    for number in range(3):
        layers.zeroed.weight.main_grad.zero_()
        x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        with model.no_sync() if number < 2 else nullcontext():
            (model(x).float() - x.detach()).square().mean().backward()
    model.finish_grad_sync()
    for weight, master in masters.items():
        master.grad = weight.main_grad
    optimizer.step()
    for weight, master in masters.items():
        weight.data.copy_(master)
