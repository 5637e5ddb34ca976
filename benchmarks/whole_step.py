"""How good `check`'s whole-step gain is: python benchmarks/whole_step.py FOLDER [CASE]...

Each case trains bare in BF16 and in FP8, in turn, five times, and once more in FP8 under `check`.
It needs a GPU to itself. MEGATRON names a checkout of Megatron-LM core_v0.19.0, and TITAN one of
torchtitan 0.2.2 that is on PYTHONPATH. What FOLDER already holds is judged again, not run again.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from turns import ALL_STEPS, EXAMPLES, Job

from fp4audit.audit import store
from fp4audit.policy.settings import Settings
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Unjudged

ROUNDS, MOST_ERROR, LEAST_ADVISED_GAIN = 5, 0.10, 1.05
PATIENCE_S = float(os.environ.get("PATIENCE_S", 600))
MEGATRON, TITAN = os.environ.get("MEGATRON", ""), os.environ.get("TITAN", "")
# Four layers of Llama 3 8B's widths.
WIDE = f"""{MEGATRON}/pretrain_gpt.py --num-layers 4 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --seq-length 8192
    --max-position-embeddings 8192 --position-embedding-type rope --swiglu --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0
    --hidden-dropout 0 --attention-backend fused --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --bf16 --use-distributed-optimizer --overlap-grad-reduce
    --overlap-param-gather --micro-batch-size 1 --global-batch-size 4 --train-iters 1000
    --lr 1.5e-4 --min-lr 1e-5 --lr-decay-style cosine --mock-data --tokenizer-type NullTokenizer
    --vocab-size 32000 --split 99,1,0 --num-workers 1 --no-create-attention-mask-in-dataloader
    --log-interval 1 --log-throughput --eval-interval 1000 --eval-iters 2"""
WIDE_FP8 = f"{WIDE} --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max"
COMPILED = f"""-m torchtitan.train --compile.enable --training.steps 1000
    --job.config_file {TITAN}/torchtitan/models/llama3/train_configs/debug_model.toml
    --model.hf_assets_path {TITAN}/tests/assets/tokenizer
    --training.dataset_path {os.environ.get("DATA", f"{TITAN}/tests/assets/c4_test")}"""
SMALL = f"{EXAMPLES}/small_gemms.py"


class Pair(NamedTuple):
    gib: float  # of each job
    steps: int  # timed in a turn
    bf16: str
    fp8: str
    advised: str | None = None  # with the report's first fix


CASES = {
    "small_gemms": Pair(5, 8, f"{SMALL} bf16 {ALL_STEPS}", f"{SMALL} current {ALL_STEPS}"),
    "torchtitan": Pair(3, 5, COMPILED, f"{COMPILED} --model.converters quantize.linear.float8"),
    "clean": Pair(13, 4, f"{EXAMPLES}/clean.py bf16", f"{EXAMPLES}/clean.py current"),
    "megatron": Pair(31, 1, WIDE, f"{WIDE_FP8} --fp8-param-gather", WIDE_FP8),
}


def record(folder: Path, names: list[str]) -> None:
    """As many jobs at once as the card's memory holds."""
    wanted = [
        (folder / f"{name}_{kind}{suffix}", case, script)
        for name, case in CASES.items()
        for kind, suffix, script in (
            ("bf16", ".json", case.bf16),
            ("fp8", ".json", case.fp8),
            ("advised", ".json", case.advised),
            ("checked", ".fp4audit", case.fp8),
        )
        if name in names and script
    ]
    waiting = [each for each in wanted if not each[0].exists()]
    while waiting:
        query = [
            "nvidia-smi",
            "-i",
            "0",
            "--query-gpu=memory.free",
            "--format=csv,noheader,nounits",
        ]
        free_gib, wave = int(subprocess.check_output(query)) / 1024, []
        while waiting and (not wave or waiting[0][1].gib <= free_gib):
            wave.append(waiting.pop(0))
            free_gib -= wave[-1][1].gib
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            run_wave(wave, Path(scratch))


def run_wave(wave: list[tuple[Path, Pair, str]], scratch: Path) -> None:
    started, jobs = time.monotonic(), {}
    for result, case, script in wave:
        check = [sys.executable, "-m", "fp4audit", "check", "--keep-trace", "--save", result, "--"]
        before = ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1"] if case is CASES["megatron"] else []
        before += check if result.suffix == ".fp4audit" else []
        jobs[result] = Job(before, script.split(), result.with_suffix(".log"), scratch)
    steps = {path: case.steps for path, case, _ in wave if jobs[path].arrives(started + PATIENCE_S)}
    print(f"{len(steps)} of {len(wave)} jobs began in {time.monotonic() - started:.0f} s")
    times: dict[Path, list[float]] = {path: [] for path in steps if path.suffix == ".json"}
    for number in range(ROUNDS):
        for path in list(times)[:: -1 if number % 2 else 1]:
            times[path] += jobs[path].run(steps[path])
            path.write_text(json.dumps([round(step, 2) for step in times[path]]))
    for path in times:
        jobs[path].process.kill()
    for path in times:
        jobs[path].process.wait()
    for path in (path for path in steps if path not in times):
        jobs[path].run(ALL_STEPS)
    for job in jobs.values():
        job.process.wait()
    print(f"and ended in {time.monotonic() - started:.0f} s")


def judge(folder: Path, name: str) -> bool:
    times = {
        path.stem.rpartition("_")[2]: statistics.median(json.loads(path.read_text()))
        for path in folder.glob(f"{name}_*.json")
    }
    audit = store.load(folder / f"{name}_checked.fp4audit")
    # The other jobs held memory, but waited.
    audit.ranks[0].shares_gpu = False
    if isinstance(estimate := Case(audit, Settings()).whole_step, Unjudged):
        print(f"{name}: no estimate, which {estimate.reason}")
        return False
    gain, measured = estimate.gain, times["bf16"] / times["fp8"]
    print(
        f"{name} on {audit.run.gpu}: estimated {gain.expected:.2f}x ({gain.low:.2f} to "
        f"{gain.high:.2f}), measured {measured:.2f}x ({times['bf16']:.1f} to {times['fp8']:.1f} "
        f"ms): {(error := gain.expected / measured - 1):+.1%}"
    )
    if advised := times.get("advised"):
        print(f"  with the first fix: {advised:.1f} ms, {times['bf16'] / advised:.2f}x")
    advice_pays = not CASES[name].advised or times["fp8"] / times["advised"] >= LEAST_ADVISED_GAIN
    return abs(error) <= MOST_ERROR and advice_pays


def main() -> None:
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(CASES)
    folder.mkdir(parents=True, exist_ok=True)
    record(folder, names)
    sys.exit(sum(not judge(folder, name) for name in names))


if __name__ == "__main__":
    main()
