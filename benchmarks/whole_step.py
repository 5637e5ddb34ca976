"""How good `check`'s and `compare`'s gains are: python benchmarks/whole_step.py FOLDER [CASE]...

Each case trains bare in BF16 and in FP8, in turn, five times, and once more in each under `check`.
It needs a GPU to itself. What FOLDER already holds is judged again, not run again.

Variables name the checkouts. MEGATRON is Megatron-LM core_v0.19.0, CODONFM the recipe
codonfm_native_te of bionemo-framework 3a9d005, TITAN torchtitan 0.2.2, and NANOCHAT nanochat
92d63d4, whose data and tokenizer must be ready.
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

from turns import ALL_STEPS, EXAMPLES, Job, forth_and_back

from fp4audit.audit import store
from fp4audit.compare.comparison import compare
from fp4audit.policy.settings import Settings
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Unjudged

ROUNDS, LEAST_ADVISED_GAIN = 5, 1.05
PATIENCE_S = float(os.environ.get("PATIENCE_S", 600))
MEGATRON, TITAN, CODONFM, NANOCHAT = (
    os.environ.get(name, "") for name in ("MEGATRON", "TITAN", "CODONFM", "NANOCHAT")
)
CHECK = [sys.executable, "-m", "fp4audit", "check", "--keep-trace", "--no-numerics"]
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
CODONS = f"""{CODONFM}/train_fsdp2.py --config-name encodon_1b use_fp32_master_weights=true
    dataset.data_path={CODONFM}/train.parquet dataset.micro_batch_size=32
    checkpoint.ckpt_dir=null"""
CHAT = """-m scripts.base_train --depth=4 --aspect-ratio=384 --device-batch-size=8
    --total-batch-size=32768 --window-pattern=L --num-iterations=1000 --eval-every=-1
    --core-metric-every=-1 --sample-every=-1"""


def importing(checkout: str) -> str:
    return f"PYTHONPATH={os.pathsep.join(filter(None, (os.environ.get('PYTHONPATH'), checkout)))}"


class Pair(NamedTuple):
    gib: float  # of each job
    steps: int  # timed in a turn
    bf16: str
    fp8: str
    advised: str | None = None  # with the report's first fix
    env: tuple[str, ...] = ()  # arguments of `env`
    most_error: float = 0.10


CASES = {
    "small_gemms": Pair(5, 8, f"{SMALL} bf16 {ALL_STEPS}", f"{SMALL} current {ALL_STEPS}"),
    "torchtitan": Pair(
        3,
        5,
        COMPILED,
        f"{COMPILED} --model.converters quantize.linear.float8",
        env=(importing(TITAN),),
    ),
    "clean": Pair(13, 4, f"{EXAMPLES}/clean.py bf16", f"{EXAMPLES}/clean.py current"),
    "megatron": Pair(
        31,
        1,
        WIDE,
        f"{WIDE_FP8} --fp8-param-gather",
        WIDE_FP8,
        env=("CUDA_DEVICE_MAX_CONNECTIONS=1",),
    ),
    # One job takes 35 GiB while it steps, and three about half of that while they wait.
    "codonfm": Pair(
        22,
        4,
        CODONS,
        f"{CODONS} fp8_config.enabled=true",
        env=("ONE_AT_A_TIME=1",),
        most_error=0.07,
    ),
    # With RANK set, it would start NCCL.
    "nanochat": Pair(
        11, 10, CHAT, f"{CHAT} --fp8", env=("-u", "RANK", importing(NANOCHAT)), most_error=0.07
    ),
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
            ("base", ".fp4audit", case.bf16),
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
        before = ["env", *case.env]
        if result.suffix == ".fp4audit":
            as_base = ["--expect", "bf16", "--no-reference"] if script == case.bf16 else []
            before += [*CHECK, *as_base, "--save", result, "--"]
        jobs[result] = Job(before, script.split(), result.with_suffix(".log"), scratch)
    steps = {path: case.steps for path, case, _ in wave if jobs[path].arrives(started + PATIENCE_S)}
    print(f"{len(steps)} of {len(wave)} jobs began in {time.monotonic() - started:.0f} s")
    times: dict[Path, list[float]] = {path: [] for path in steps if path.suffix == ".json"}
    for number in range(ROUNDS):
        for path in forth_and_back(times, number):
            times[path] += jobs[path].run(steps[path])
            path.write_text(json.dumps([round(step, 2) for step in times[path]]))
    for path in times:
        jobs[path].process.kill()
    for path in times:
        jobs[path].process.wait()
    for path in (path for path in steps if path not in times):
        print(f"{path.stem} has its turn after {time.monotonic() - started:.0f} s")
        jobs[path].run(ALL_STEPS)
    for job in jobs.values():
        job.process.wait()
    print(f"and ended in {time.monotonic() - started:.0f} s")


def judge(folder: Path, name: str) -> bool:
    times = {
        path.stem.rpartition("_")[2]: statistics.median(json.loads(path.read_text()))
        for path in folder.glob(f"{name}_*.json")
    }
    paths = [folder / f"{name}_{kind}.fp4audit" for kind in ("base", "checked")]
    if not (times.keys() >= {"bf16", "fp8"} and all(path.exists() for path in paths)):
        print(f"{name}: a job did not finish; its log is in {folder}")
        return False
    base, audit = map(store.load, paths)
    # The other jobs held memory, but waited.
    base.ranks[0].shares_gpu = audit.ranks[0].shares_gpu = False
    if isinstance(estimate := Case(audit, Settings()).whole_step, Unjudged):
        print(f"{name}: no estimate, which {estimate.reason}")
        return False
    gain, measured = estimate.gain, times["bf16"] / times["fp8"]
    print(
        f"{name} on {audit.run.gpu}: estimated {gain.expected:.2f}x ({gain.low:.2f} to "
        f"{gain.high:.2f}), measured {measured:.2f}x ({times['bf16']:.1f} to {times['fp8']:.1f} "
        f"ms): {(error := gain.expected / measured - 1):+.1%}"
    )
    compared = compare(("BF16", base), ("FP8", audit), Settings())
    if not (speedup := compared.speedup):
        print("  `compare` gives no speedup.", *compared.warnings)
        return False
    before, after = (side.step_us / 1e3 for side in (compared.base, compared.candidate))
    print(
        f"  `compare`: {speedup:.2f}x ±{compared.spread or 0:.1%} ({before:.1f} to {after:.1f} "
        f"ms): {(miss := speedup / measured - 1):+.1%}"
    )
    if advised := times.get("advised"):
        print(f"  with the first fix: {advised:.1f} ms, {times['bf16'] / advised:.2f}x")
    advice_pays = not CASES[name].advised or times["fp8"] / times["advised"] >= LEAST_ADVISED_GAIN
    return max(abs(error), abs(miss)) <= CASES[name].most_error and advice_pays


def main() -> None:
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(CASES)
    folder.mkdir(parents=True, exist_ok=True)
    record(folder, names)
    sys.exit(sum(not judge(folder, name) for name in names))


if __name__ == "__main__":
    main()
