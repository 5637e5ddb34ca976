"""Trains on the CPU for ever, unless the arguments name a mishap and the step that it follows."""

import os
import signal
import subprocess
import sys
import time

import torch

mishap, when = (sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else (None, None)
# A process outside the job's process group, as a compile worker or an uploader would be.
helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("pids", os.getpid(), helper.pid)

model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 10**9):
    model(torch.randn(16, 32)).square().mean().backward()
    try:
        optimizer.step()
    except SystemExit:
        if mishap != "swallow":
            raise
    print(f"finished step {step}")
    if step != when:
        continue
    if mishap == "crash":
        raise ValueError("the data ran out in /home/someone/private/shard.bin")
    if mishap == "memory":
        torch.empty(2**50)
    if mishap == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "deaf":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if mishap in ("hang", "deaf"):
        print("hanging")
        time.sleep(600)
    if mishap == "end":
        break
