"""A framework's advice comes from one file of rules/frameworks/, and frameworks stack."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from advice import BRIDGE, TORCHTITAN, advice, flags_in
from blackwell.verdicts import RUNS
from constructed import BLACKWELL_KERNELS, QKV, on_blackwell, row
from support import ROOT, fp4audit, recording, report_on, saved
from traffic import audit_of

from fp4audit.attribution.purposes import purpose_of
from fp4audit.audit.model import Option, Request
from fp4audit.data import RULES_DIR, load_rules
from fp4audit.kernels.classifier import Classifier
from fp4audit.loading.inputs import load_job
from fp4audit.verdict.stack import Stack

# Constructed: a trainer over an engine, neither of which exists.
ADAPTER = 'from ..adapter import Adapter\n\nADAPTER = Adapter(("{}",))\n'
ADVICE = {
    "toy_engine": """level = 2
        signs = [{ package = "toy_engine" }]
        causes.outside = { text = "the engine opened no autocast", fix = "set engine.fp8" }""",
    "a_toy_trainer": """level = 3
        signs = [{ package = "a_toy_trainer", layer_type = "Linear$" }]
        causes.outside.fix = "pass --toy-fp8"
        """,
}


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The environment of a copy of fp4audit that has two more files for each toy."""
    package = tmp_path_factory.mktemp("extended") / "fp4audit"
    shutil.copytree(ROOT / "src" / "fp4audit", package)
    shutil.copytree(RULES_DIR, package / "rules")
    for name, words in ADVICE.items():
        (package / "probe" / "frameworks" / f"{name}.py").write_text(ADAPTER.format(name))
        (package / "rules" / "frameworks" / f"{name}.toml").write_text(words)
    return {"PYTHONPATH": str(package.parent)}


def test_the_probe_finds_a_new_adapter(extended):
    code = "from fp4audit.probe.frameworks import adapters; print([a.packages for a in adapters()])"

    found = subprocess.check_output([sys.executable, "-c", code], env=extended, text=True)

    assert all(name in found for name in ADVICE)


@pytest.mark.parametrize(
    ("packages", "cause", "fix"),
    [
        ((), "called outside te.autocast", "widen the autocast"),
        (("toy_engine",), "the engine opened no autocast", "set engine.fp8"),
        (("a_toy_trainer",), "called outside te.autocast", "pass --toy-fp8"),
        (("a_toy_trainer", "toy_engine"), "the engine opened no autocast", "pass --toy-fp8"),
    ],
)
def test_the_outermost_framework_has_the_last_word(extended, tmp_path, packages, cause, fix):
    audit = recording("outside_autocast")
    audit.run.versions |= dict.fromkeys(packages, "1.0")

    result = fp4audit("report", "--format", "json", saved(audit, tmp_path), env=extended)

    (finding,) = result.findings("precision-fallback")
    assert finding["cause"].startswith(cause) and finding["fix"].startswith(fix)


def of_framework(name):
    return load_job([ROOT / "tests" / "data" / "frameworks" / f"{name}.fp4audit.xz"], Classifier())


def test_torchtitan_lies_over_torchao():
    assert Stack(of_framework("titan_fp8")).frameworks == ["torchao", "torchtitan"]


def test_a_library_that_was_only_imported_did_not_run():
    audit = of_framework("megatron_local_impl")
    audit.run.versions["torchao"] = "0.14"
    audit.requests = [Request("fp8", "framework", "constructed")]

    assert Stack(audit).frameworks == ["megatron"]


@pytest.mark.parametrize("path", sorted(RULES_DIR.glob("frameworks/*.toml")), ids=lambda p: p.stem)
def test_a_framework_rewords_only_topics_that_exist(path):
    framework = load_rules(f"frameworks/{path.stem}")

    for file in ("causes", "numerics"):
        for topic, words in framework.get(file, {}).items():
            assert topic in load_rules(file) and words.keys() <= {"text", "fix"}


@pytest.mark.parametrize(
    ("frameworks", "adapter"), [(BRIDGE, "megatron_bridge"), (TORCHTITAN["0.4"], "torchtitan")]
)
def test_a_framework_without_flags_is_advised_none(frameworks, adapter):
    # The launch lines of Bridge and of torchtitan 0.4 take no setting as a flag.
    assert flags_in(advice(frameworks, adapter)) == set()
    assert flags_in(advice(frameworks[:-1]))


def test_bridge_is_advised_in_its_fields(tmp_path):
    audit = load_job([ROOT / "examples" / "runs" / "megatron_no_format.tar.xz"], Classifier())
    audit.run.versions["megatron.bridge"] = "0.8.0"

    (finding,) = report_on(audit, tmp_path).findings("precision-fallback")

    assert finding["fix"].startswith("set `mixed_precision.fp8=hybrid` on every rank")


@pytest.mark.parametrize(
    ("versions", "fix"),
    [({}, "`--fp8-margin 7`"), ({"megatron.bridge": "0.8.0"}, "`mixed_precision.fp8_margin=7`")],
)
def test_a_pinned_option_is_spelled_as_the_framework_takes_it(tmp_path, versions, fix):
    audit = of_framework("megatron_tp2")
    audit.run.versions |= versions
    (tmp_path / "fp4audit.toml").write_text("[recipe]\nmargin = 7")
    for recipe in audit.recipes:
        recipe.options["margin"] = 0

    (finding,) = report_on(audit, tmp_path).findings("recipe-mismatch")

    assert fix in finding["fix"]


@pytest.mark.parametrize(
    ("version", "is_blamed"), [("0.19.0+5be9626", True), ("0.19.2", False), ("0.21.0", False)]
)
def test_expert_overlap_is_blamed_only_where_it_lost_fp4(tmp_path, version, is_blamed):
    audit = load_job([RUNS / "megatron_overlap.tar.xz"], Classifier())
    audit.run.versions["megatron.core"] = version

    (finding,) = report_on(audit, tmp_path).findings("precision-fallback")

    assert ("--overlap-moe-expert-parallel-comm" in finding["fix"]) == is_blamed


@pytest.mark.parametrize(
    ("options", "release"),
    [
        ({}, "0.2"),
        ({"settings": "config"}, "0.3"),
        ({"settings": "config", "flags": "none"}, "0.4"),
    ],
)
def test_torchtitans_advice_is_that_of_its_release(options, release):
    audit = of_framework("titan_fp8")
    audit.options += [Option(f"torchtitan.{name}", value) for name, value in options.items()]

    assert Stack(audit).frameworks == TORCHTITAN[release]


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", "nvfp4"])
def test_delayed_scaling_is_advised_only_in_place_of_plain_fp8(tmp_path, precision):
    audit = on_blackwell(precision)
    for pass_, casts_us in (("fprop", 100), ("dgrad", 2000)):
        gemm = row(audit, QKV, pass_)
        gemm.gemm_us, gemm.quantize_us, gemm.spread_us = 1000, casts_us, 0

    (finding,) = report_on(audit, tmp_path).findings("dgrad-slowdown")

    assert ("delayed" in finding["fix"]) == (precision == "fp8")


@pytest.mark.parametrize(
    ("package", "precision", "is_offered"),
    [("core", "nvfp4", True), ("megatron_fsdp", "nvfp4", False), ("megatron_fsdp", "fp8", True)],
)
def test_megatron_fsdp_is_offered_no_fp4_weights(tmp_path, package, precision, is_offered):
    audit, callers = audit_of("weights_gathered_high"), [f"{package}.param_and_grad_buffer.gather"]
    call = SimpleNamespace(op="all_gather", callers=callers, group="", type="", bits=16, traits=[])
    for gather in (each for each in audit.collectives if each.purpose == "weights"):
        gather.purpose, gather.scheme = purpose_of(call)
    for gemm in (gemm for gemm in audit.gemms if gemm.executed == "fp8" != precision):
        gemm.kernel, gemm.dispatched = BLACKWELL_KERNELS[precision], precision
        gemm.executed = precision

    found = report_on(audit, tmp_path).findings("high-precision-communication")

    assert bool(found) == is_offered
