"""How good `bench`'s projection is: python benchmarks/projection.py FOLDER. Needs a GPU to itself.

Trains examples/clean.py's model under each recipe, in turn, five times, with no probe. Projects
those steps three times, each from an audit in BF16 and a `bench` of its own, and compares the
medians. What FOLDER already holds is judged again, not run again.
"""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from turns import forth_and_back

from fp4audit.audit.store import load
from fp4audit.bench import store
from fp4audit.bench.analysis import analyse
from fp4audit.bench.job_shapes import workload_of_audit
from fp4audit.bench.recipes import MODES
from fp4audit.policy.settings import Settings

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
RECIPE_NAMES = ("bf16", "delayed", "current", "block")
RUNS, STEPS, WARMUP, PROJECTIONS, BENCH_ROUNDS, MOST_ERROR = 5, 8, 3, 3, 4, 0.05


def bench(audit: Path, results: Path) -> None:
    """In this process, which saves importing torch once more."""
    from fp4audit.bench.measure import measure

    workload = workload_of_audit(load(audit), Settings())
    *_, record = measure(workload, RECIPE_NAMES, MODES, BENCH_ROUNDS)
    store.save(record, results)


def train_in_turn(results: Path) -> None:
    sys.path.insert(0, str(EXAMPLES))
    from model import Decoder

    models = {name: Decoder() for name in RECIPE_NAMES}
    times: dict[str, list[float]] = {name: [] for name in RECIPE_NAMES}
    for number in range(RUNS):
        for name in forth_and_back(RECIPE_NAMES, number):
            times[name].append(round(step_ms(models[name], name), 2))
        results.write_text(json.dumps(times))


def step_ms(model: object, name: str) -> float:
    import transformer_engine.pytorch as te
    from model import RECIPES, train

    recipe, starts = RECIPES[name]() if name in RECIPES else None, []

    def precision():
        # Each step ends by reading its loss, so the GPU is idle here.
        starts.append(time.perf_counter())
        return te.autocast(recipe=recipe) if recipe else contextlib.nullcontext()

    with contextlib.redirect_stdout(io.StringIO()):
        train(model, precision, steps=STEPS)
    return statistics.median(end - start for start, end in pairwise(starts[WARMUP:])) * 1e3


def projected_ms(audit: Path) -> dict[str, float]:
    if not (results := audit.with_suffix(".json")).exists():
        bench(audit, results)
    record = store.from_document(json.loads(results.read_text()))
    record.workload = workload_of_audit(load(audit), Settings())
    return {each.recipe: each.step_us.expected / 1e3 for each in analyse(record).projections}


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    audits = [folder / f"bf16_{number}.fp4audit" for number in range(PROJECTIONS)]
    for audit in (each for each in audits if not each.exists()):
        check = ["check", "--expect", "bf16", "--keep-trace", "--save", audit]
        subprocess.run([sys.executable, "-m", "fp4audit", *check, EXAMPLES / "clean.py", "bf16"])
    # Before the benchmark, whose profiler may leave launches slower.
    if not (steps := folder / "steps.json").exists():
        train_in_turn(steps)
    projections = list(map(projected_ms, audits))
    times, errors = json.loads(steps.read_text()), []
    print(load(audits[0]).run.gpu)
    for name in RECIPE_NAMES:
        own, measured = sorted(each[name] for each in projections), statistics.median(times[name])
        errors.append(statistics.median(own) / measured - 1)
        print(
            f"{name}: projected {statistics.median(own):.1f} ms, measured {measured:.1f} ms "
            f"({min(times[name]):.1f} to {max(times[name]):.1f}): {errors[-1]:+.1%} "
            f"({own[0] / measured - 1:+.1%} to {own[-1] / measured - 1:+.1%})"
        )
    sys.exit(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    main()
