"""The real DeepSpeed on the CPU, with three groups and two microbatches: STAGE [TYPE]"""

import sys

import deepspeed
import torch

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # slowly, on any CPU
stage, half = int(sys.argv[1]), (*sys.argv[2:], "bf16")[0]
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3)))
optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model], 1e-2)
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5},
    # Its first updates overflow, and are skipped.
    half: {"enabled": True} | ({"initial_scale_power": 24} if half == "fp16" else {}),
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(200):
    batch = torch.randn(16, 128, dtype=model[0].weight.dtype)
    engine.backward(engine(batch).float().square().mean())
    engine.step()
