"""The figure that a report ends with, against steps that were measured in both precisions."""

import json
import statistics
from dataclasses import replace

import pytest
from constructed import on_blackwell
from output_support import MARKUP, in_every_format
from support import ROOT, fp4audit, real, recording, report_on, saved
from traffic import replicas

import fp4audit as api
from fp4audit.audit.model import ON_HOST, Collective, Kernel
from fp4audit.bench.job_shapes import workload_of_audit
from fp4audit.compare.comparison import compare
from fp4audit.figures.costs import layer_costs
from fp4audit.figures.pace import Pace, Range
from fp4audit.figures.ranks import step_times
from fp4audit.policy.settings import Settings
from fp4audit.verdict.case import Case

DATA = ROOT / "tests" / "data" / "step"
WIDE_BF16, WIDE_FP8 = DATA / "wide_bf16.fp4audit.xz", DATA / "wide_fp8.fp4audit.xz"
PARALLEL = sorted((DATA.parent / "parallel").glob("*.tar.xz"))
CAST = "cast_transpose_general_kernel"
BARE_US = {
    name: statistics.median(steps) * 1e3
    for name, steps in json.loads((DATA / "bare_steps.json").read_text()).items()
}


def audit_of(path):
    return api.report(path).audit


def closing(audit, folder):
    return report_on(audit, folder).json["whole_step"]


def assert_meets(gain, measured):
    assert gain["expected"] == pytest.approx(measured, rel=0.1)
    assert gain["low"] < measured < gain["high"]


@pytest.mark.parametrize(
    ("bf16", "fp8"),
    [
        (WIDE_BF16, WIDE_FP8),
        *(
            (real("bf16_nothing_requested"), real(f"clean_{r}"))
            for r in ("delayed", "current", "block")
        ),
        (real("bf16_nothing_requested"), real("outside_autocast")),
    ],
)
def test_one_run_tells_what_a_pair_of_runs_measures(bf16, fp8):
    before, after = (step_times(audit_of(path), "untraced")[0] for path in (bf16, fp8))
    gain = fp4audit("report", "--format", "json", fp8).json["whole_step"]["gain"]
    assert_meets(gain, before / after)


@pytest.mark.parametrize(
    ("file", "case"),
    [("small_gemms.tar.xz", "small_gemms"), ("titan_compiled.fp4audit.xz", "torchtitan")],
)
def test_a_host_bound_job_loses_the_time_of_launching_its_casts(tmp_path, file, case):
    audit = audit_of(DATA / file)
    audit.ranks[0].shares_gpu = False
    step = closing(audit, tmp_path)
    assert_meets(step["gain"], BARE_US[f"{case}_bf16"] / BARE_US[f"{case}_fp8"])
    assert step["held_back_by"][0]["key"] == "idle"
    assert "launching casts" in step["held_back_by"][0]["what"]


@pytest.mark.parametrize("job", ["codonfm", "nanochat"])
def test_check_and_compare_agree_with_bare_runs_of_others_jobs(job, tmp_path):
    base, audit = (audit_of(DATA / f"{job}_{kind}.fp4audit.xz") for kind in ("bf16", "fp8"))
    base.ranks[0].shares_gpu = audit.ranks[0].shares_gpu = False

    estimated = closing(audit, tmp_path)["gain"]["expected"]
    compared = compare(("BF16", base), ("FP8", audit), Settings()).speedup

    measured = BARE_US[f"{job}_bf16"] / BARE_US[f"{job}_fp8"]
    assert (estimated, compared) == pytest.approx((measured, measured), rel=0.07)


def test_a_trace_shows_who_sets_the_pace():
    host, gpu = (
        audit_of(DATA / f"{name}.tar.xz").ranks[0] for name in ("small_gemms", "clean_bf16")
    )
    assert gpu.late_launch_share < 0.1 < 0.9 < host.late_launch_share
    assert gpu.cast_idle_share == 0 < 0.15 < host.cast_idle_share < 0.3


def test_the_steps_after_the_pause_are_not_taken_for_sustained_ones():
    audit = audit_of(DATA / "clean_bf16.tar.xz")
    untraced_us = step_times(audit, "untraced")[0]
    assert untraced_us < 0.96 * BARE_US["clean_bf16"]
    job = workload_of_audit(audit, Settings()).job
    assert job.step_us == pytest.approx(BARE_US["clean_bf16"], rel=0.02)
    for sample in audit.samples:
        sample.throttled = ""
    assert workload_of_audit(audit, Settings()).job.step_us == untraced_us


@pytest.mark.parametrize(
    ("busy_us", "late", "kernels_us", "step_us"),
    [(100, 0.0, -30, 70), (20, 1.0, -10, 110), (80, 0.25, -20, 87.5), (60, 1.0, 70, 130)],
)
def test_kernels_count_where_they_are_queued_and_launches_where_not(
    busy_us, late, kernels_us, step_us
):
    changed = Pace(100, busy_us, 0.3, late).changed(Range.around(kernels_us), Range.around(10))
    assert changed.low <= changed.expected == pytest.approx(step_us)


def test_the_cast_in_the_optimizer_is_on_the_first_screen_and_in_every_format(tmp_path):
    result, files = in_every_format(WIDE_FP8, tmp_path)
    screen = "\n".join(result.stdout.splitlines()[:24])
    assert CAST in screen and "drop `--fp8-param-gather`" in screen and "63.3 ms" in screen
    for suffix in ("txt", "md", "html"):
        text = " ".join(files[suffix].split())
        assert "1.04x BF16 for the whole step" in text and "of casts in the optimizer" in text
    document = json.loads(files["json"])
    warned = {each["rule"] for each in document["findings"] if each["severity"] == "warning"}
    assert warned == {"quantization-dominated", "unfused-quantization"}
    assert document["step_budget_us"]["quantization"] == pytest.approx(76_300, rel=0.01)
    held = {each["key"]: each for each in document["whole_step"]["held_back_by"]}
    assert list(held) == ["other", "idle", "optimizer-casts"]
    assert held["optimizer-casts"]["fix"].endswith("unless it saves more in gathers")


def with_the_cast(**changes):
    audit = audit_of(WIDE_FP8)
    cast = audit.kernels[0]
    audit.kernels[0] = replace(cast, **changes)
    audit.ranks[0].busy_us += audit.kernels[0].total_us - cast.total_us
    for step in audit.steps:
        if step.duration_us:
            step.duration_us += (audit.kernels[0].total_us - cast.total_us) / audit.ranks[0].steps
    return audit


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"total_us": 20_000}, {}),  # sharded over 16 ranks
        (
            {"name": "fp8_block_scaling_partial_cast_kernel", "tags": ""},
            {"quantization-dominated": "master copies"},
        ),
        (
            {"role": "quantization"},
            {"quantization-dominated": "gathers", "unfused-quantization": "gathers"},
        ),
        ({"name": "adam_kernel", "tags": ""}, {}),
    ],
)
def test_casts_outside_the_layers_warn_where_they_matter(tmp_path, changes, causes):
    findings = report_on(with_the_cast(**changes), tmp_path).json["findings"]
    warned = {each["rule"]: each["cause"] for each in findings if each["severity"] == "warning"}
    assert warned.keys() == causes.keys()
    assert all(causes[rule] in cause for rule, cause in warned.items())


def test_the_wait_for_launches_counts_against_the_gain(tmp_path):
    audit = recording("clean_block")
    assert not report_on(audit, tmp_path).findings("quantization-dominated")
    audit.ranks[0].cast_idle_share = 0.6
    for step in audit.steps:
        step.duration_us = 75_000
    (finding,) = report_on(audit, tmp_path).findings("quantization-dominated")
    assert "launches the casts" in finding["cause"]


def test_rates_follow_from_the_shapes(tmp_path):
    step = closing("clean_current", tmp_path)
    seconds, tokens = step["step_us"] / 1e6, 4 * 2048
    fp8, bf16 = 6 * tokens * 4 * 12 * 4096**2 / 1e12, 6 * tokens * 4096 * 8192 / 1e12
    assert step["tflops"] == pytest.approx((fp8 + bf16) / seconds)
    assert step["peak_share"] == pytest.approx((fp8 / 1979 + bf16 / 989) / seconds)
    assert step["tokens_per_second"] == pytest.approx(tokens / seconds)


def test_what_is_not_known_is_left_out(tmp_path):
    audit = recording("clean_current")
    audit.gemms = [gemm for gemm in audit.gemms if gemm.module != "lm_head"]
    audit.run.gpu = "a card of the future"
    step = closing(audit, tmp_path)
    assert step["tflops"] and (step["peak_share"], step["tokens_per_second"]) == (None, None)


def test_a_fallback_is_named_with_its_fix(tmp_path):
    held = {each["key"]: each for each in closing("outside_autocast", tmp_path)["held_back_by"]}
    assert held["fallback"]["fix"] == "widen the autocast"
    assert held["fallback"]["us"] == pytest.approx(5000, rel=0.2)


def test_a_baseline_gains_nothing_and_is_given_no_advice(tmp_path):
    step = closing("bf16_nothing_requested", tmp_path)
    assert (set(step["gain"].values()), step["held_back_by"]) == ({1}, [])


@pytest.mark.parametrize("gpu", ["NVIDIA H200", "a card of the future"])
def test_without_references_the_range_widens_and_says_so(tmp_path, gpu):
    audit = recording("clean_current")
    audit.run.gpu, known = gpu, closing("clean_current", tmp_path)
    for gemm in audit.gemms:
        gemm.bf16_us = None
    step = closing(audit, tmp_path)
    assert (
        step["gain"]["low"]
        < known["gain"]["low"]
        < known["gain"]["expected"]
        < step["gain"]["high"]
    )
    assert (known["caveats"], "no BF16 reference" in step["caveats"][0]) == ([], True)


def test_gemms_of_unknown_precision_and_a_traced_step_are_owned_up_to(tmp_path):
    audit = recording("clean_current")
    audit.steps = [step for step in audit.steps if step.phase != "untraced"]
    for gemm in audit.gemms[:12]:
        gemm.executed = "unknown"
    unknown, traced = closing(audit, tmp_path)["caveats"]
    assert "unknown precision" in unknown and "profiler's cost" in traced


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (DATA / "small_gemms.tar.xz", "unshared GPU"),
        (ROOT / "tests" / "data" / "traces" / "te_fp8_healthy.sqlite.xz", "`check` records"),
    ],
)
def test_no_figure_without_trusted_steps(tmp_path, path, reason):
    result, files = in_every_format(path, tmp_path)
    step = json.loads(files["json"])["whole_step"]
    assert reason in step.pop("withheld") and not any(step.values())
    assert "gain not estimated" in result.text and "TFLOP" not in result.text


def test_a_kernels_name_stays_text(tmp_path):
    audit = with_the_cast(name=f"quantize_[bold]&`|\x1b{MARKUP}".replace("<", "").replace(":", ""))
    _, files = in_every_format(saved(audit, tmp_path), tmp_path)
    assert "quantize_[bold]&amp;" in files["html"] and "\x1b" not in files["txt"]


def test_compare_names_the_cast_on_its_first_screen(tmp_path):
    files = [tmp_path / f"out.{suffix}" for suffix in ("json", "html")]
    result = fp4audit(
        "compare", WIDE_BF16.name, WIDE_FP8.name, "-o", files[0], "-o", files[1], cwd=DATA
    )
    assert CAST in "\n".join(result.stdout.splitlines()[:24]) and CAST in files[1].read_text()
    document = json.loads(files[0].read_text())
    cast, *rest = document["kernels"]
    assert (cast["name"], cast["role"], cast["change"]) == (
        CAST,
        "cast in the optimizer",
        "appeared",
    )
    assert [each["role"] for each in rest] == ["quantization"]
    parts = {part["key"]: part for part in document["waterfall"]}
    other = parts["other"]
    assert [part["key"] for part in other["parts"]] == ["attention", "optimizer", "other"]
    assert sum(part["candidate_us"] for part in other["parts"]) == pytest.approx(
        other["candidate_us"]
    )
    assert abs(other["change_us"]) < 5000 < 70_000 < parts["quantization"]["change_us"]


def test_compare_lists_what_grew_or_went_and_no_noise(tmp_path):
    def changes(base, candidate):
        listed = fp4audit("compare", base, candidate, "--format", "json").json["kernels"]
        return {each["name"]: each["change"] for each in listed}

    assert changes(real("bf16_nothing_requested"), real("bf16_fp8_expected")) == {}
    assert changes(WIDE_FP8, WIDE_BF16)[CAST] == "went"
    assert changes(saved(with_the_cast(total_us=20_000), tmp_path), WIDE_FP8) == {CAST: "grew"}
    assert changes(WIDE_BF16, DATA / "small_gemms.tar.xz") == {}


def with_traffic(purpose, bits, exposed_us, transport="c10d"):
    """A real GPU-bound run, with a made-up collective that lengthens each step."""
    audit = recording("clean_current")
    rank, total_us = audit.ranks[0], 5 * exposed_us
    rank.late_launch_share = 0.0
    row = Collective(0, "all_gather", purpose, 5, 5, bits=bits, transport=transport)
    audit.collectives.append(replace(row, total_us=total_us, exposed_us=total_us))
    if transport != ON_HOST:
        audit.kernels.append(Kernel(0, "ncclDevKernel", "communication", 5, total_us))
        rank.busy_us += total_us
    for step in audit.steps:
        step.duration_us = step.duration_us and step.duration_us + exposed_us
    return audit


@pytest.mark.parametrize(
    ("purpose", "bits", "in_bf16_us", "key"),
    [
        ("scales", 32, 0, "scale-reductions"),
        ("weights", 8, 40_000, "communication"),
        ("gradients", 16, 20_000, "communication"),
        ("pipeline", 16, 20_000, "pipeline"),
    ],
)
def test_what_travels_counts_by_its_purpose_and_width(tmp_path, purpose, bits, in_bf16_us, key):
    alone_us = closing(with_traffic(purpose, bits, 0), tmp_path)["bf16_step_us"]["expected"]
    result = report_on(with_traffic(purpose, bits, 20_000), tmp_path)
    step = result.json["whole_step"]
    assert step["bf16_step_us"]["expected"] == pytest.approx(alone_us + in_bf16_us, abs=100)
    assert (step["held_back_by"][0]["key"], round(step["held_back_by"][0]["us"], -3)) == (
        key,
        20_000,
    )
    assert bool(result.findings("quantization-dominated")) == (purpose == "scales")


@pytest.mark.parametrize(("purpose", "bits"), [("scales", 32), ("weights", 8)])
def test_a_wait_for_a_late_peer_is_no_cost_or_gain_of_low_precision(tmp_path, purpose, bits):
    audit = replicas(with_traffic(purpose, bits, 20_000), 2)
    audit.collectives[1].exposed_us = 0.0
    result = report_on(audit, tmp_path)
    step, plain = result.json["whole_step"], with_traffic("gradients", 16, 20_000)
    assert step["gain"]["expected"] == closing(plain, tmp_path)["gain"]["expected"]
    assert not result.findings("quantization-dominated")
    assert (
        "tokens/s with any padding on this rank" in fp4audit("report", saved(audit, tmp_path)).text
    )


def test_casts_that_take_more_than_the_gain_are_no_part_of_it(tmp_path):
    (finding,) = report_on(with_traffic("scales", 32, 90_000), tmp_path).findings(
        "quantization-dominated"
    )
    assert "ms, more than the " in finding["message"]


def test_no_figure_from_a_step_that_is_shorter_than_its_casts(tmp_path):
    audit = with_traffic("scales", 32, 90_000)
    for step in audit.steps:
        step.duration_us = 20_000.0
    assert "do not fit" in closing(audit, tmp_path)["withheld"]


@pytest.mark.parametrize("share", [-0.5, 2.0, float("inf")])
def test_a_share_that_is_none_is_damage(tmp_path, share):
    audit = recording("clean_current")
    audit.ranks[0].cast_idle_share = share
    result = fp4audit("report", saved(audit, tmp_path))
    assert (result.code, "ranks.cast_idle_share" in result.stderr) == (2, True)


def test_a_blocking_collective_is_no_slow_host(tmp_path):
    step = closing(with_traffic("gradients", 16, 50_000, ON_HOST), tmp_path)
    assert step["held_back_by"][0]["key"] == "communication" and step["gain"]["low"] > 1.1


@pytest.mark.parametrize("path", PARALLEL, ids=lambda p: p.name)
def test_every_command_means_one_rank_by_the_busiest(path):
    audit = audit_of(path)
    computing = {
        rank.rank: sum(
            k.total_us for k in audit.kernels if k.rank == rank.rank and k.role != "communication"
        )
        for rank in audit.ranks
    }
    busiest = f"rank {max(computing, key=computing.get)}, the busiest"

    assert busiest in " ".join(compare(("a", audit), ("b", audit), Settings()).notes)
    assert busiest in " ".join(workload_of_audit(audit, Settings()).notes)


def test_the_step_and_its_gain_are_of_the_same_rank(tmp_path):
    audit = replicas(recording("clean_current"), 3)
    for kernel in audit.kernels:
        kernel.total_us *= 1.1 if kernel.rank == 1 else 1

    text = fp4audit("report", saved(audit, tmp_path)).text

    assert "untraced on rank 1" in text
    assert "for the whole step of rank 1" in text


@pytest.mark.parametrize(
    ("gpu", "speedup", "basis"),
    [("NVIDIA B300 SXM6", 5, "measured"), ("NVIDIA B200", 4, "estimated"), (None, 4, "estimated")],
)
def test_a_speedup_is_limited_by_the_cards_own_peaks(gpu, speedup, basis):
    audit = on_blackwell("nvfp4")
    audit.run.gpu = gpu
    for gemm in audit.gemms:
        gemm.bf16_us, gemm.quantize_us = 5 * gemm.gemm_us, 0.0

    case = Case(audit, Settings())

    costs = layer_costs(case.by_layer, case.timed_steps, gpu)
    assert {(round(cost.speedup, 6), cost.basis) for cost in costs} == {(speedup, basis)}
    step = case.whole_step
    assert step.saved_us.expected == pytest.approx((speedup - 1) * step.low_gemm_us)
