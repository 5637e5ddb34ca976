"""NeMo Automodel's overrides and conversion around a constructed model and loop: OVERRIDE..."""

import sys
from pathlib import Path

import torch
from nemo_automodel.components.config._arg_parser import parse_args_and_load_config
from nemo_automodel.components.quantization.fp8 import apply_fp8_to_model, build_fp8_config

Path("job.yaml").write_text("fp8: {emulate: true}")
config = parse_args_and_load_config("job.yaml", sys.argv[1:])
model = torch.nn.Sequential()
model.gate_proj, model.up_proj = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
model.odd_proj, model.lm_head = torch.nn.Linear(128, 136), torch.nn.Linear(136, 256)
apply_fp8_to_model(model, config=build_fp8_config(config.fp8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    model(torch.randn(128, 128)).square().mean().backward()
    optimizer.step()
