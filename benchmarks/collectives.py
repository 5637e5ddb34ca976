"""What recording collectives costs: python benchmarks/collectives.py. Needs a GPU to itself.

Rehearses one of two tensor-parallel ranks of four Llama 3 8B layers under nsys. The job takes the
probe's hooks on collectives out for every other step, and times its own steps: 1% is less than
two runs differ by. The target is for a step that the GPU bounds. One that the host bounds pays for
every call, and is shown beside it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import forth_and_back

PAIRS, SETTLING_STEPS, MOST_SLOWDOWN = 40, 3, 0.01
HIDDEN, FFN, HEADS, TOKENS, LAYERS = 4096, 14336, 32, 8192, 4
# The sequences of a step.
SIZES = {"GPU-bound": 4, "host-bound": 1}


def build():
    """An optimizer, and a function that gives the loss of so many sequences."""
    import torch
    import torch.distributed as dist
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    dist.init_process_group("nccl")
    options = {"set_parallel_mode": True, "sequence_parallel": True, "tp_size": 2}
    options |= {"tp_group": dist.group.WORLD, "params_dtype": torch.bfloat16, "bias": False}
    options |= {"activation": "swiglu", "hidden_dropout": 0, "attention_dropout": 0}
    layers = (te.TransformerLayer(HIDDEN, FFN, HEADS, **options) for _ in range(LAYERS))
    model, recipe = torch.nn.Sequential(*layers), Float8CurrentScaling()

    def loss_of(sequences: int):
        inputs = torch.randn(TOKENS // 2, sequences, HIDDEN, device="cuda", dtype=torch.bfloat16)
        with te.autocast(recipe=recipe):
            return model(inputs).float().square().mean()

    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), loss_of


def train(results: Path) -> None:
    optimizer, loss_of = build()
    from fp4audit_probe.install import probe

    def step(sequences: int, is_recorded: bool) -> tuple[float, int]:
        """Its milliseconds, and the collectives that the probe saw."""
        (probe.collectives.hooks.apply if is_recorded else probe.collectives.hooks.undo)()
        started = time.perf_counter()
        (loss := loss_of(sequences)).backward()
        calls = len(probe.collectives._sent.running)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        milliseconds = (time.perf_counter() - started) * 1e3
        assert probe.schedule.window.is_traced and bool(calls) == is_recorded
        return milliseconds, calls

    def pair(sequences: int, number: int) -> tuple[float, float, int]:
        steps = {on: step(sequences, on) for on in forth_and_back((True, False), number)}
        return steps[True][0], steps[False][0], steps[True][1]

    pairs = {}
    for name, sequences in SIZES.items():
        for _ in range(SETTLING_STEPS):
            step(sequences, True)
        pairs[name] = [pair(sequences, number) for number in range(PAIRS)]
    results.write_text(json.dumps(pairs))


def main() -> None:
    check = [sys.executable, "-m", "fp4audit", "check", "--rehearse", "0/2", "--steps", "1000"]
    check += ["--keep-writes"]  # the job writes its timings
    with tempfile.TemporaryDirectory() as scratch:
        results, job = Path(scratch, "steps.json"), Path(__file__).resolve()
        done = subprocess.run([*check, job, results], cwd=scratch, capture_output=True, text=True)
        if not results.exists():
            sys.exit(done.stderr)
        pairs = json.loads(results.read_text())
    slowdowns = {}
    for name, rows in pairs.items():
        recorded, unrecorded, calls = map(statistics.median, zip(*rows, strict=True))
        low, slowdowns[name], high = statistics.quantiles(on / off - 1 for on, off, _ in rows)
        print(
            f"{name}, {calls:g} collectives: {recorded:.2f} ms recorded and {unrecorded:.2f} ms "
            f"not; {slowdowns[name]:+.2%} a pair (quartiles {low:+.2%} and {high:+.2%})"
        )
    sys.exit(slowdowns["GPU-bound"] > MOST_SLOWDOWN)


if __name__ == "__main__":
    train(Path(sys.argv[1])) if sys.argv[1:] else main()
