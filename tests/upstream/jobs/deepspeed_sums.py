"""FP8 layers under the real DeepSpeed on the CPU, one with a transposed gradient: STAGE"""

import sys
from pathlib import Path

import deepspeed
import torch

sys.path.append(str(Path(__file__).parents[2] / "jobs"))
from fp8 import WIDTH, Linear

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
stage = int(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Sequential()
for kind in ("plain", "spoiled", "last"):
    model.add_module(kind, Linear())
config = {
    "train_micro_batch_size_per_gpu": 64,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.01,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5},
    "bf16": {"enabled": True},
}
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(40):
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    engine.backward((engine(x).float() - x.detach()).square().mean())
    if engine.is_gradient_accumulation_boundary():
        weight = model.spoiled.weight
        gradient = deepspeed.utils.safe_get_full_grad(weight).T.contiguous()
        deepspeed.utils.safe_set_full_grad(weight, gradient)
    engine.step()
