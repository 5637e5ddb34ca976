"""`bench` on saved results: real ones, and copies of them that a test has changed."""

import json

import pytest
from msgspec import structs
from support import ROOT, fp4audit

from fp4audit.audit import store as audit_store
from fp4audit.bench import store
from fp4audit.bench.job_shapes import workload_of_audit
from fp4audit.bench.record import Measurement, Record, Timing
from fp4audit.policy.settings import Settings

DATA = ROOT / "tests" / "data" / "bench"
SMALL = DATA / "small_gemms.bench.json"
PASSES = ("fprop", "dgrad", "wgrad")
# Steps of examples/clean.py on the card that ran clean_bf16.bench.json.
MEASURED_US = {"delayed": 52_400, "current": 55_000, "block": 60_500}


@pytest.fixture
def show(tmp_path):
    def run(record, *options):
        record.constructed = "changed by a test"
        store.save(record, tmp_path / "changed.json")
        return fp4audit("bench", tmp_path / "changed.json", "--format", "json", *options)

    return run


@pytest.fixture
def small():
    return store.from_document(json.loads(SMALL.read_text()))


@pytest.fixture
def ideal():
    """A real BF16 job, with timings in which FP8 halves each GEMM and each pass casts for 50 us."""
    workload = workload_of_audit(audit_store.load(DATA / "clean_bf16.fp4audit"), Settings())
    record = Record(workload, gpu=workload.job.gpu)
    for shape in workload.shapes:
        bf16_us = shape.flops / 650e6
        for recipe, mode, us, host_us in (
            ("bf16", "autocast", bf16_us, 100),
            ("bf16", "pre-quantized", bf16_us, 20),
            ("current", "autocast", bf16_us / 2 + 50, 200),
            ("current", "pre-quantized", bf16_us / 2, 20),
        ):
            if recipe == "bf16" or not shape.kept_high:
                passes = {name: Timing([[us]], host_us) for name in PASSES}
                record.measurements.append(Measurement(shape.name, recipe, mode, passes))
    return record


def measurement(record, recipe, mode):
    return next(m for m in record.measurements if (m.recipe, m.mode) == (recipe, mode))


def test_small_gemms_should_stay_in_bf16():
    result = fp4audit("bench", SMALL, "--format", "json")
    document = result.json
    assert (result.code, document["recommended"]) == (0, "bf16")
    assert {shape["recommended"] for shape in document["shapes"]} == {"bf16"}
    assert document["winners"] == {"autocast": "bf16", "pre-quantized": "delayed"}
    _, *low = document["projections"]
    assert [(p["limited_by"], p["speedup"] < 1) for p in low] == [("host", True)] * 3
    assert all(figure["confirmed"] for figure in document["model"])


@pytest.mark.parametrize(
    ("name", "measured_us"),
    [
        ("clean_bf16", MEASURED_US),
        ("clean_bf16_h100", {"delayed": 55_980, "current": 58_170, "block": 64_040}),
    ],
)
def test_the_projection_meets_the_steps_that_the_same_gpu_ran(name, measured_us):
    document = fp4audit("bench", DATA / f"{name}.bench.json", "--format", "json").json
    steps = {each["recipe"]: each["step_us"] for each in document["projections"]}
    for recipe, step_us in measured_us.items():
        assert steps[recipe]["expected"] == pytest.approx(step_us, rel=0.05)
        assert steps[recipe]["low"] < step_us < steps[recipe]["high"]


def test_at_the_power_cap_the_projection_comes_within_3_percent(show):
    record = store.from_document(json.loads((DATA / "clean_bf16.bench.json").read_text()))
    audit = audit_store.load(ROOT / "examples/recordings/bf16_nothing_requested.fp4audit")
    record.workload = workload_of_audit(audit, Settings())

    _, *low = show(record).json["projections"]

    steps = {each["recipe"]: each["step_us"]["expected"] for each in low}
    assert steps == pytest.approx(MEASURED_US, rel=0.03)


@pytest.mark.parametrize(
    ("is_capped", "job_us", "bench_us", "low_us"),
    [
        # The tensor cores rest for 11/16 of the step, not 1/2: the lead of 25% grows to 34.4%.
        (True, 800, 600, 600 / (1 + 0.25 * 11 / 8)),
        (False, 800, 600, 480),  # the ratio alone carries over
        (True, 800, 520, 400),  # no more than the tensor cores' speedup
        (True, 1200, 700, 840),  # a slow kernel of the job's own gains by the ratio
    ],
)
def test_a_gemm_that_took_1000_us_in_the_benchmark(
    show, ideal, is_capped, job_us, bench_us, low_us
):
    job = ideal.workload.job
    job.gemms = [
        structs.replace(gemm, gemm_us=job_us) for gemm in job.gemms if gemm.shape != "lm_head"
    ]
    job.step_us = job.busy_us = 2 * 48 * job_us
    job.power_capped, job.late_launch_share = is_capped, 0
    for each in ideal.measurements:
        each.passes = dict.fromkeys(PASSES, Timing([[1000 if each.recipe == "bf16" else bench_us]]))

    step = show(ideal).json["projections"][1]["step_us"]["expected"]

    assert step == pytest.approx(job.step_us - 48 * (job_us - low_us))


def test_the_text_gives_figures_reasons_and_a_chart():
    text = fp4audit("bench", SMALL).text
    assert "FP8 current 0.048 0.042 0.015 0.106" in text
    assert "NVFP4: Device compute capability 10.0 or higher required" in text
    assert "█" in text and "ADVICE: stay in BF16" in text and "Convergence is not judged" in text


def test_json_output_is_saved_results_too(tmp_path):
    first = fp4audit("bench", SMALL, "-o", tmp_path / "out.json", "-o", tmp_path / "out.html")
    assert fp4audit("bench", tmp_path / "out.json").stdout == first.stdout
    assert "layernorm_qkv" in (tmp_path / "out.html").read_text()


def test_the_kernels_alone_give_no_advice():
    document = fp4audit("bench", SMALL, "--pre-quantize", "--recipe", "block", "--format=json").json
    assert [(f["recipe"], f["mode"]) for f in document["model"]] == [
        ("bf16", "pre-quantized"),
        ("block", "pre-quantized"),
    ]
    assert (document["recommended"], document["projections"]) == (None, [])


def test_the_jobs_kernels_against_cublas(show, small):
    custom = small.workload.job.gemms[0]
    custom.kernel, custom.gemm_us = "my_gemm", 2 * custom.gemm_us
    slow, *rest = show(small).json["kernels"]
    assert not slow["same_kernel"] and slow["share_of_cublas"] == pytest.approx(0.5, abs=0.05)
    assert all(k["same_kernel"] and 0.85 < k["share_of_cublas"] < 1.15 for k in rest)


def test_a_measurement_in_the_wrong_precision_is_thrown_out(show, small):
    measurement(small, "delayed", "autocast").passes["wgrad"].executed = "bf16"
    document = show(small).json
    shape = document["shapes"][0]
    assert shape["problems"][0].startswith("FP8 delayed autocast: Wgrad ran in BF16")
    assert len(shape["figures"]) == 7
    total = next(f for f in document["model"] if f["recipe"] == "delayed")
    assert (total["in_bf16"], total["quantize_us"]) == ([shape["name"]], None)


def test_a_run_in_which_nothing_was_timed_is_inconclusive(show, small):
    for each in small.measurements:
        each.passes, each.problem = {}, "does not fit in the GPU's memory"
    result = show(small)
    assert (result.code, result.json["recommended"]) == (3, None)


def test_a_gpu_bound_step_gains_what_its_gemms_do(show, ideal):
    job = ideal.workload.job
    job.late_launch_share = 0
    gemm_us = sum(g.calls * g.gemm_us for g in job.gemms if g.shape != "lm_head")
    options = ("--total-steps", 360_000, "--gpus", 8, "--gpu-hour-price", 2.5)
    document = show(ideal, *options).json
    measured, fp8 = document["projections"]
    assert set(measured["step_us"].values()) == {job.step_us}
    step = fp8["step_us"]
    assert step["expected"] == pytest.approx(job.step_us - gemm_us / 2 + 48 * 50)
    assert step["low"] < step["expected"] < step["high"] < job.step_us
    assert fp8["hours"]["high"] == pytest.approx(step["high"] / 1e4)
    assert fp8["cost"]["low"] == pytest.approx(step["low"] / 1e4 * 8 * 2.5)
    assert [shape["recommended"] for shape in document["shapes"]] == ["current"] * 4 + ["bf16"]


def test_gemms_that_the_gpu_waits_for_gain_nothing_and_pay_their_launches(show, ideal):
    job, steps = ideal.workload.job, []
    for job.late_launch_share in (0, 0.1):
        steps.append(show(ideal).json["projections"][1]["step_us"]["expected"])
    assert steps[1] == pytest.approx(0.9 * steps[0] + 0.1 * (job.step_us + 48 * 100))


def test_a_host_bound_step_gains_nothing_from_faster_gemms(show, ideal):
    job = ideal.workload.job
    job.step_us = 2 * job.busy_us
    document = show(ideal).json
    assert document["projections"][1]["step_us"]["expected"] == job.step_us + 48 * 100
    assert {shape["recommended"] for shape in document["shapes"]} == {"bf16"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda record: setattr(record.workload.job, "gpu", "NVIDIA B200"), "ran on NVIDIA B200"),
        (lambda record: setattr(record.workload.job, "steady", False), "unsteady"),
        (lambda record: setattr(record.workload.job, "step_us", None), "no untraced steps"),
        (lambda record: setattr(record.workload.job.gemms[0], "precision", "fp8"), "already runs"),
        (lambda record: record.measurements.__delitem__(slice(4)), "was not timed"),
    ],
)
def test_no_projection_without_its_evidence(show, ideal, change, reason):
    change(ideal)
    document = show(ideal).json
    assert document["projections"] == []
    assert any("No step is projected" in note and reason in note for note in document["notes"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"schema": 1', '"schema": 2', "written by a newer fp4audit"),
        ('"tokens": 16384', '"tokens": "many"', "shapes[0].tokens"),
        ('"tokens": 16384', '"tokens": -1', "shapes[0].tokens"),
        ('"rounds": [[', '"rounds": [[1e300, ', "rounds[0][0]"),
        ('"tokens": 16384', '"tokens": 0', "has a size of 0"),
        ('"rounds": [[', '"rounds": [[NaN, ', "rounds[0][0]"),
        ('"rounds": [[', '"rounds": [[], [', "lacks times"),
        ('"recipe": "block"', '"recipe": "fp6"', "unknown shape, recipe or mode"),
        ('"workload"', '"work"', "missing required field `workload`"),
        ('"measurements": [', '"measurements": ', "valid JSON"),
    ],
)
def test_damaged_results_name_their_cause(tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(SMALL.read_text().replace(old, new, 1))
    result = fp4audit("bench", tmp_path / "bad.json")
    assert result.code == 2 and cause in result.stderr
