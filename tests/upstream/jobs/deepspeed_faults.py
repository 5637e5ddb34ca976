"""FP8 layers under the real DeepSpeed on the CPU: deepspeed_faults.py STAGE [WORD]...

Each layer is named for what is done to it.
"""

import sys
from pathlib import Path

import deepspeed
import torch

sys.path.append(str(Path(__file__).parents[2] / "jobs"))
from fp8 import WIDTH, Linear, SideBySide

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # slowly, on any CPU
stage, words = int(sys.argv[1]), set(sys.argv[2:])
kinds = [
    "first",
    *sorted(words & {"resting", "unpaced", "masked", "dead", "orphaned"}),
    "middle",
    "last",
]
torch.manual_seed(0)
model = SideBySide({kind: Linear() for kind in kinds})
if "dead" in model:
    model["dead"].weight.register_hook(torch.zeros_like)
if "masked" in model:
    model["masked"].weight.register_hook(lambda x: x * (torch.arange(WIDTH) < WIDTH // 4)[:, None])
paced = [model[kind].weight for kind in kinds if kind not in ("unpaced", "orphaned")]
groups = [{"params": paced}]
if "unpaced" in model:
    groups.append({"params": model["unpaced"].parameters(), "lr": 0})
zero = {"stage": stage, "reduce_bucket_size": 40_000, "overlap_comm": False}
if "offload" in words:
    zero["offload_optimizer"] = {"device": "cpu"}
config = {
    "train_micro_batch_size_per_gpu": 64,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.01,
    "zero_optimization": zero,
    "zero_force_ds_cpu_optimizer": False,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "bf16"},
}
if "overflowing" in words:
    config |= {"bf16": {}, "data_types": {}, "fp16": {"enabled": True, "initial_scale_power": 8}}
    # In the first attempt at the step that is inspected.
    model["middle"].weight.register_hook(
        lambda x: x * torch.inf if engine.global_steps == 11 else x
    )
optimizer = torch.optim.AdamW(groups, 2e-9 if "warming" in words else 1e-3)
engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
torch.manual_seed(1 + engine.global_rank)
for _ in range(40):
    if "cleared" in words:
        optimizer.zero_grad()
    x = torch.randn(64, WIDTH, dtype=paced[0].dtype, requires_grad=True)
    engine.backward((engine(x).float() - x.detach().roll(1, 1)).square().mean())
    engine.step()
