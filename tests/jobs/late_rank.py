"""On two ranks: the second reaches its first GEMM seconds late, as a later pipeline stage does."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
time.sleep(4 * dist.get_rank())
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(14):
    model(torch.randn(8, 64)).sum().backward()
    dist.barrier()
    optimizer.step()
    time.sleep(0.1)
