"""FP8 layers under the real DeepSpeed on the CPU: deepspeed_faults.py STAGE [WORD]...

Each layer is named for what is done to it.
"""

import sys
from pathlib import Path

import deepspeed
import torch

sys.path.append(str(Path(__file__).parents[2] / "jobs"))
from fp8 import WIDTH, Linear

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
stage, words = int(sys.argv[1]), set(sys.argv[2:])
kinds = ["first", *sorted(words & {"resting", "unpaced", "dead", "orphaned"}), "middle", "last"]


class Model(torch.nn.ModuleDict):
    def forward(self, x):
        y = x
        for kind, layer in self.items():
            with torch.set_grad_enabled(kind != "resting"):
                part = layer(x)
            y = y + part
        return y


torch.manual_seed(0)
model = Model({kind: Linear() for kind in kinds})
if "dead" in model:
    model["dead"].weight.register_hook(torch.zeros_like)
paced = [model[kind].weight for kind in kinds if kind not in ("unpaced", "orphaned")]
groups = [{"params": paced}]
if "unpaced" in model:
    groups.append({"params": model["unpaced"].parameters(), "lr": 0})
zero = {"stage": stage, "reduce_bucket_size": 40_000, "overlap_comm": "overlap" in words}
if "offload" in words:
    zero["offload_optimizer"] = {"device": "cpu"}
config = {
    "train_micro_batch_size_per_gpu": 64,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.01,
    "zero_optimization": zero,
    "zero_force_ds_cpu_optimizer": False,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32" if "fp32" in words else "bf16"},
}
optimizer = torch.optim.AdamW(groups, 2e-9 if "warming" in words else 1e-3)
engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
torch.manual_seed(1 + engine.global_rank)
for _ in range(40):
    if "cleared" in words:
        optimizer.zero_grad()
    if "model_cleared" in words:
        engine.zero_grad()
    x = torch.randn(64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    engine.backward((engine(x).float() - x.detach().roll(1, 1)).square().mean())
    engine.step()
    if engine.global_rank == 0 and engine.global_steps == 11:
        held = getattr(optimizer, "fp32_partitioned_groups_flat", paced)
        print("state", sum(each.double().sum() for each in held).item().hex())
