"""Writes small training scripts into a test's folder, and checks them on the CPU."""

import shlex
import sys

from support import fp4audit, free_port

PYTHON = shlex.quote(sys.executable)
CHECK = ("check", "--profiler", "torch", "--no-reference", "--format", "json")
# Without an optimizer each backward pass is a step, and torch starts much sooner.
_TRAINING = """\
import atexit, os, signal, subprocess, sys, threading, time
from pathlib import Path
import torch
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32))
def train(*_):
    for step in range(1, {steps} + 1):
        model(torch.randn(16, 32)).square().mean().backward()
        {each_step}
{before}
if __name__ == "__main__":
    {main}
"""


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def training(folder, before="", each_step="pass", main="train()", steps=10**9):
    text = _TRAINING.format(before=before, each_step=each_step, main=main, steps=steps)
    return write(folder, "train.py", text)


def torchrun(*options):
    address = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    return f"{PYTHON} -m torch.distributed.run {address} {' '.join(options)}"


def check_shell(folder, line, *options):
    """Checks a launch script that holds this line. `{train}` is the usual command."""
    write(folder, "launch.sh", line.replace("{train}", f"{PYTHON} train.py") + "\n")
    command = (*CHECK, *options, "--", "bash", "launch.sh")
    return fp4audit(*command, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})


def notes(result):
    return " ".join(result.json["notes"])


def gaps_beside_the_gpu(result):
    return [gap["message"] for gap in result.json["gaps"] if "GPU" not in gap["message"]]
