"""`compare`, on real recordings and on copies of them that a test has changed."""

import itertools
import re
from statistics import median

import pytest
from output_support import replicated
from support import RECORDINGS, as_file, fp4audit, recording

from fp4audit.audit.model import Gap, Gemm, Layer, Step
from fp4audit.compare.comparison import compare as compare_audits
from fp4audit.figures.ranks import step_spreads
from fp4audit.policy.settings import Settings

BF16, FP8 = "bf16_nothing_requested", "clean_current"
MIB = 2**20


@pytest.fixture
def compare(tmp_path, tmp_path_factory):
    """Takes the names of recordings, or changed audits."""

    def run(base, candidate, *options, format_name="json"):
        paths = as_file(base, tmp_path_factory.mktemp("base")), as_file(candidate, tmp_path)
        return fp4audit("compare", *paths, "--format", format_name, *options)

    return run


def relabelled(precision, saved_mib=0, name=FP8):
    """An FP8 recording as if it had run in a Blackwell format."""
    audit = recording(name)
    for gemm in audit.gemms:
        if gemm.executed == "fp8":
            gemm.executed, gemm.scaling = precision, None
    audit.ranks[0].allocator_peak_bytes -= saved_mib * MIB
    return audit


def slowed(factor):
    audit = recording(FP8)
    for step in audit.steps:
        step.duration_us = step.duration_us and step.duration_us * factor
    return audit


def test_the_waterfall_adds_up_to_both_steps(compare):
    result = compare(BF16, FP8)
    document, parts = result.json, {part["key"]: part for part in result.json["waterfall"]}
    assert result.code == 0
    assert list(parts) == ["kernels", "quantization", "high-precision", "other", "idle"]
    for side in ("base", "candidate"):
        total = sum(part[f"{side}_us"] for part in parts.values())
        assert total == pytest.approx(document[side]["step_us"])
    assert parts["kernels"]["speedup_so_far"] == pytest.approx(2, abs=0.2)
    assert parts["quantization"]["base_us"] == 0 < parts["quantization"]["candidate_us"]
    assert parts["idle"]["speedup_so_far"] == pytest.approx(document["speedup"])


def test_fp8_takes_more_memory_than_bf16_and_that_is_no_warning(compare):
    document = compare(BF16, FP8).json
    memory = document["memory"]
    assert [peak["meter"] for peak in memory["peaks"]] == ["allocator", "NVML"]
    assert all(peak["candidate_bytes"] > peak["base_bytes"] for peak in memory["peaks"])
    # 4 layers of 12 x 4096^2 weights gain two FP8 copies; 7 x 4096 inputs a token lose a byte.
    assert memory["weights_saved_bytes"] == -2 * 4 * 12 * 4096**2
    assert memory["inputs_saved_bytes"] == 4 * 7 * 4096 * 8192
    assert document["findings"] == []


def test_no_two_real_runs_of_one_model_raise_the_memory_warning():
    names = (BF16, FP8, "clean_delayed", "outside_autocast", "recompute")
    runs = [(name, recording(name)) for name in names]
    for base, candidate in itertools.permutations(runs, 2):
        comparison = compare_audits(base, candidate, Settings())
        assert comparison.memory.predicted_bytes is not None
        assert {each.rule for each in comparison.findings} <= {"slower"}, (base[0], candidate[0])


def test_a_missing_saving_of_nvfp4_warns(compare, tmp_path):
    result = compare(relabelled("mxfp8"), relabelled("nvfp4"))
    (finding,) = result.findings("no-memory-saving")
    assert not finding.keys() & {"brief_fix", "lost_us", "kind"}
    assert (finding["severity"], result.code) == ("warning", 0)
    assert result.json["memory"]["predicted_bytes"] == 1140 * MIB
    config = tmp_path / "fp4audit.toml"
    config.write_text('[rules.no-memory-saving]\nseverity = "error"\n')
    assert compare(relabelled("mxfp8"), relabelled("nvfp4"), "--config", config).code == 1


def test_a_saving_that_only_the_allocator_shows_is_enough(compare):
    assert compare(relabelled("mxfp8"), relabelled("nvfp4", saved_mib=900)).json["findings"] == []


def test_recomputation_leaves_no_saving_to_miss(compare):
    base, candidate = (relabelled(each, name="recompute") for each in ("mxfp8", "nvfp4"))
    document = compare(base, candidate).json
    assert (document["memory"]["predicted_bytes"], document["findings"]) == (0, [])


def test_the_layers_outside_the_autocast_are_named(compare):
    changes = [c for c in compare(FP8, "outside_autocast").json["layers"] if c["changed_precision"]]
    assert sorted(module for change in changes for module in change["modules"]) == [
        "layers.3.layernorm_mlp.fc1",
        "layers.3.layernorm_mlp.fc2",
        "layers.3.self_attention.layernorm_qkv",
        "layers.3.self_attention.proj",
    ]
    text = compare(FP8, "outside_autocast", format_name="text").text
    assert "layers.3.self_attention.proj FP8 current -> BF16" in text


def test_a_layer_that_only_got_slower_is_named(compare):
    audit = recording(FP8)
    for gemm in audit.gemms:
        gemm.gemm_us *= 1.5 if gemm.module == "layers.1.layernorm_mlp.fc1" else 1.05
    (change,) = compare(FP8, audit).json["layers"]
    assert change["modules"] == ["layers.1.layernorm_mlp.fc1"]
    assert not change["changed_precision"] and change["speedup"] < 0.75


def test_renamed_layers_are_matched_by_shape(compare):
    audit = recording(BF16)
    for row in (*audit.gemms, *audit.layers):
        row.module = f"model.{row.module}"
    assert compare(audit, FP8).json["waterfall"] == compare(BF16, FP8).json["waterfall"]


@pytest.mark.parametrize(
    ("factor", "limit", "code"), [(1.04, 5, 0), (1.12, 5, 1), (1.0, -10, 1), (0.8, -10, 0)]
)
def test_max_slowdown_gates(compare, factor, limit, code):
    result = compare(FP8, slowed(factor), "--max-slowdown", limit)
    assert (result.code, len(result.findings("max-slowdown"))) == (code, code)


def timed(*steps_ms, busy_share=1.0):
    """Constructed: the FP8 recording with these untraced steps, and its GPU busy for so long."""
    audit = recording(FP8)
    audit.steps = [step for step in audit.steps if step.phase != "untraced"]
    audit.steps += [Step(0, 20 + n, "untraced", 1000.0 * ms) for n, ms in enumerate(steps_ms)]
    audit.ranks[0].busy_us = busy_share * 1000 * median(steps_ms) * audit.ranks[0].steps
    return audit


@pytest.mark.parametrize(
    ("steps_ms", "busy_share", "spread"),
    [
        ((50, 50, 50), 1, 0),
        ((49, 50, 52), 1, 0.03),
        ((*[50] * 9, 500), 1, 0),  # one stall in ten steps
        ((50, 50, 50), 0.9, 0.025),
        ((50, 50, 50), 0.3, 0.1),
        ((50,) * 10, 0.3, 0.05),
    ],
)
def test_a_step_spreads_with_its_times_and_with_the_hosts_part(steps_ms, busy_share, spread):
    audit = timed(*steps_ms, busy_share=busy_share)
    assert step_spreads(audit, "untraced") == {0: pytest.approx(spread)}


@pytest.mark.parametrize(
    ("rule", "options"), [("slower", ()), ("max-slowdown", ("--max-slowdown", 5))]
)
@pytest.mark.parametrize(("steps_ms", "fires"), [((55, 56, 57), True), ((50, 56, 62), False)])
def test_a_longer_step_counts_only_beyond_the_spread(compare, rule, options, steps_ms, fires):
    result = compare(timed(50, 50, 50), timed(*steps_ms), *options)

    assert bool(result.findings(rule)) == fires
    assert ("less than the runs' spread" in " ".join(result.json["notes"])) != fires
    assert result.json["speedup_spread"] == pytest.approx((steps_ms[2] - steps_ms[0]) / 2 / 56)


@pytest.mark.parametrize(("steps_ms", "code"), [((40, 56, 72), 3), ((34, 50, 66), 0)])
def test_no_gate_is_passed_by_a_very_wide_spread(compare, steps_ms, code):
    result = compare(timed(50, 50, 50), timed(*steps_ms), "--max-slowdown", 5)

    assert (result.code, "too wide to gate on" in result.gaps) == (code, code == 3)


def test_no_gate_passes_on_a_spread_too_wide_to_tell(compare):
    wild = timed(75, 75, 180)

    gated = compare(timed(50, 50, 50), wild, "--max-slowdown", 10)

    assert (gated.code, "too wide to gate on" in gated.gaps) == (3, True)
    assert compare(timed(50, 50, 50), wild).code == 0


def test_the_spread_does_not_excuse_a_run_without_its_optimizer(compare):
    candidate = timed(50, 56, 62)
    candidate.kernels = [kernel for kernel in candidate.kernels if kernel.role != "optimizer"]

    result = compare(timed(50, 50, 50), candidate, "--max-slowdown", 5)

    assert (result.code, "running no optimizer" in result.gaps) == (3, True)


def scaled(audit, tokens=1.0, calls=1.0, outputs=1.0, modules=""):
    for gemm in (gemm for gemm in audit.gemms if modules in gemm.module):
        rows, columns = {"dgrad": "mk", "wgrad": "kn"}.get(gemm.pass_, "mn")
        setattr(gemm, rows, round(getattr(gemm, rows) * tokens))
        setattr(gemm, columns, round(getattr(gemm, columns) * outputs))
        gemm.calls = round(gemm.calls * calls)
    return audit


def without(audit, module="", pass_=None):
    audit.gemms = [
        g for g in audit.gemms if not (g.module.startswith(module) and pass_ in (None, g.pass_))
    ]
    audit.layers = [x for x in audit.layers if any(g.module == x.module for g in audit.gemms)]
    return audit


def of_ranks(world_size):
    return replicated(FP8, world_size, (), "")


UNEQUAL = {
    "half the tokens": (lambda: (FP8, scaled(recording(FP8), tokens=0.5)), "8,192 against 4,096"),
    "twice the tokens": (lambda: (FP8, scaled(slowed(2), tokens=2)), "tokens a step"),
    "fewer microbatches": (lambda: (scaled(recording(FP8), calls=2), FP8), "tokens a step"),
    "a narrower MLP": (lambda: (FP8, scaled(recording(FP8), outputs=0.5, modules="fc1")), "-16%"),
    "wider, with fewer tokens": (lambda: (FP8, scaled(recording(FP8), 0.5, 1, 2)), "tokens"),
    "one block of 80": (
        lambda: ("deep", without(recording("deep"), "layers.79.")),
        "80 against 79",
    ),
    "frozen weights": (lambda: (FP8, without(recording(FP8), pass_="wgrad")), "-33%"),
    "other ranks": (lambda: (of_ranks(2), of_ranks(4)), "ranks, 2 against 4"),
}


@pytest.mark.parametrize("name", UNEQUAL)
def test_no_gate_compares_unequal_work(compare, name):
    pair, difference = UNEQUAL[name]

    result = compare(*pair(), "--max-slowdown", 10)

    assert (result.code, result.json["findings"], result.json["speedup"]) == (3, [], None)
    assert "unequal work" in result.gaps and difference in result.gaps


def test_unequal_work_has_no_speedup_and_no_gate_by_the_settings(compare, tmp_path):
    half, page = scaled(recording(FP8), tokens=0.5), tmp_path / "page.html"
    (strict := tmp_path / "strict.toml").write_text('[rules.slower]\nseverity = "error"\n')

    result = compare(BF16, half, "-o", page, format_name="text")

    assert result.code == 0 and result.text.endswith("the runs do unequal work")
    assert not re.search(r"\d\.\d\dx", result.text + page.read_text())
    assert compare(BF16, half, "--config", strict).code == 3


@pytest.mark.parametrize(
    "candidate",
    [
        lambda: scaled(recording(FP8), tokens=0.5, calls=2),
        lambda: scaled(recording(FP8), outputs=1 / 3, calls=3, modules="qkv"),
        lambda: scaled(recording(FP8), outputs=1.02, modules="lm_head"),
    ],
    ids=["other microbatches", "unfused", "a padded vocabulary"],
)
def test_the_same_work_done_another_way_is_gated(compare, candidate):
    assert compare(FP8, candidate(), "--max-slowdown", 50).code == 0
    assert compare(FP8, candidate(), "--max-slowdown", -50).code == 1


def test_recomputed_layers_and_padded_experts_do_the_same_work(compare):
    padded = recording("moe")
    for name in ("up", "down"):
        scaled(padded, tokens=1.06, modules=name)

    assert compare("moe", padded).json["unequal_work"] == []
    assert compare(FP8, "recompute").json["unequal_work"] == []


def test_a_waiver_silences_a_rule_but_not_the_limit_that_was_given(compare, tmp_path):
    (config := tmp_path / "waiver.toml").write_text(
        'fail_on = "warning"\n[[allow]]\nmodules = "*"\nrule = "slower"\nreason = "a debug build"'
    )

    waived = compare(FP8, slowed(2), "--config", config)

    (note,) = waived.findings("slower")
    assert (waived.code, note["severity"], note["message"]) == (0, "note", "waived (a debug build)")
    assert compare(FP8, slowed(2), "--config", config, "--max-slowdown", 10).code == 1


@pytest.mark.parametrize(("role", "factor"), [("attention", 0.25), ("optimizer", 0)])
def test_no_gate_holds_by_work_that_an_audit_cannot_weigh(compare, role, factor):
    """The step is 3% longer, though it is spared some 7%."""
    audit = slowed(1.03)
    for kernel in (kernel for kernel in audit.kernels if kernel.role == role):
        audit.ranks[0].busy_us -= (1 - factor) * kernel.total_us
        kernel.total_us *= factor
    audit.kernels = [kernel for kernel in audit.kernels if kernel.total_us]

    result = compare(FP8, audit, "--max-slowdown", 5)

    assert result.code == 3 and role in result.gaps
    assert compare(FP8, audit, "--max-slowdown", 20).code == 0


def test_shorter_sequences_in_unfused_attention_are_unequal_work(compare):
    def attending(length):
        audit = recording(FP8)
        audit.layers.append(Layer(0, "scores", "product"))
        audit.gemms.append(Gemm(0, "scores", "fprop", "bf16", 20, 32 * 8192, 128, length, 32))
        return audit

    assert "attention's GEMM work, by -50%" in compare(attending(4096), attending(2048)).stdout
    assert compare(attending(4096), FP8).json["unequal_work"] == []


def test_no_gate_holds_against_a_base_that_one_shared_gpu_slowed(compare):
    base = of_ranks(2)
    base.ranks[1].shares_gpu = True

    result = compare(base, of_ranks(2), "--max-slowdown", 10)

    assert (result.code, result.json["speedup"]) == (3, None)


def test_a_gate_needs_one_kind_of_gpu_and_every_rank(compare):
    other_gpu, one_node = recording(FP8), recording(FP8)
    other_gpu.run.gpu, one_node.run.world_size = "NVIDIA B200", 2

    assert "on NVIDIA B200" in compare(FP8, other_gpu, "--max-slowdown", 10).gaps
    assert "lacks rank 1" in compare(of_ranks(2), one_node, "--max-slowdown", 10).gaps
    assert compare(of_ranks(2), of_ranks(2), "--max-slowdown", 10).code == 0


def test_unsteady_times_neither_pass_nor_fail_the_gate(compare):
    audit = slowed(2)
    for gemm in audit.gemms:
        gemm.spread_us = gemm.gemm_us
    gated = compare(FP8, audit, "--max-slowdown", 5)
    assert gated.code == 3 and "unsteady" in gated.gaps
    assert "unsteady" in compare(FP8, audit).json["warnings"][0]


def test_missing_evidence_is_no_pass(compare):
    crashed = compare(FP8, "nvfp4_crashes_on_hopper", "--max-slowdown", 5, format_name="text")
    assert crashed.code == 3 and "has no timed steps" in crashed.text
    assert "absent" not in crashed.text
    audit = recording(FP8)
    audit.gaps.append(Gap("A rank is missing."))
    assert compare(audit, FP8).code == 3


def test_a_traced_step_is_never_set_against_an_untraced_one(compare):
    audit = recording("small_gemms")
    audit.steps = [step for step in audit.steps if step.phase != "untraced"]
    document = compare("small_gemms", audit).json
    assert document["speedup"] == 1 and "include tracing" in document["notes"][0]


def test_other_gpus_and_shapes_are_pointed_out(compare):
    audit = recording("small_gemms")
    audit.run.gpu = "NVIDIA B200"
    document = compare(FP8, audit).json
    gpu, shapes = document["warnings"][:2]
    assert "against NVIDIA B200" in gpu and "differ in shapes" in shapes
    assert document["memory"]["predicted_bytes"] is None
    assert compare(FP8, "clean_delayed").json["warnings"] == []


def test_losses_of_both_runs(compare):
    document = compare(BF16, FP8).json
    base, candidate = document["base"]["losses"], document["candidate"]["losses"]
    assert len(base) == 12 and candidate == pytest.approx(base, rel=0.05)


def test_files_by_suffix_and_names_that_stay_text(compare, tmp_path):
    audit = recording("outside_autocast")
    for gemm in audit.gemms:
        gemm.module = gemm.module.replace("proj", "[red]<b>\x1b[2J")
    files = [tmp_path / f"out.{suffix}" for suffix in ("txt", "json", "html")]
    result = compare(FP8, audit, *(word for file in files for word in ("-o", file)))
    text, document, page = (file.read_text() for file in files)
    assert document == result.stdout
    assert "[red]<b>\\x1b[2J" in text and "\x1b" not in text
    assert "<html" in page and "[red]<b>" not in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("absent.fp4audit",), "absent.fp4audit"), (("x", "--max-slowdown", "nan"), "a percentage")],
)
def test_wrong_usage(options, cause):
    result = fp4audit("compare", RECORDINGS / f"{FP8}.fp4audit", *options)
    assert result.code == 2 and cause in result.stderr
