"""A framework's advice comes from one file of rules/frameworks/, and frameworks stack."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, fp4audit, recording, saved

from fp4audit.audit.model import Request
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
    for name, advice in ADVICE.items():
        (package / "probe" / "frameworks" / f"{name}.py").write_text(ADAPTER.format(name))
        (package / "rules" / "frameworks" / f"{name}.toml").write_text(advice)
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
