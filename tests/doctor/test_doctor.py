"""`doctor` on a real run from an H200, and on that run spoiled in each way that it must notice."""

import json
import lzma
import re
import shutil
from dataclasses import replace

import pytest
from support import DEMOS, ROOT, RUNS, fp4audit

from fp4audit.attribution.from_run import audit_run
from fp4audit.audit.model import Numbers
from fp4audit.checks import precision_fallback
from fp4audit.doctor.examine import examine
from fp4audit.doctor.results import exit_code
from fp4audit.kernels.classifier import Classifier
from fp4audit.policy.settings import Settings
from fp4audit.verdict.finding import Finding, Where

ARCHIVE = DEMOS / "doctor.tar.xz"
RECIPES, FORMS = ("delayed", "current", "block"), ("dense", "grouped", "graphed")


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    return tmp_path / "runs" / "0"


def examined(folder):
    results = examine(folder, Settings())
    return exit_code(results), "\n".join(map(" ".join, results))


def test_every_recipe_of_an_h200_is_proven():
    result = fp4audit("doctor", ARCHIVE)

    assert result.code == 0, result.stdout
    for recipe in RECIPES:
        proof = "recognised as FP8 (dense, grouped, graphed), and 3 fallbacks to BF16 found"
        assert f"{recipe} ok {proof}" in result.text
    assert "nvfp4 absent Device compute capability 10.0" in result.text


def test_report_replays_the_archive_and_fails_on_exactly_its_bf16_layers():
    result = fp4audit("report", "--format", "json", ARCHIVE)

    errors = [finding for finding in result.json["findings"] if finding["severity"] == "error"]
    planted = {f"{recipe}.{form}.in_bf16" for recipe in RECIPES for form in FORMS}
    assert (result.code, len(result.json["gaps"]), "CUDA graph" in result.gaps) == (1, 1, True)
    assert {finding["rule"] for finding in errors} == {"precision-fallback"}
    assert {name for each in errors for name in each["modules"]} == {*planted, "bf16.dense.in_bf16"}


def test_the_archive_is_scrubbed_and_so_are_a_jobs_errors(folder, tmp_path):
    (folder / "doctor.json").write_text('{"errors": {"TE": "no /home/someone/lib/libte.so"}}')

    fp4audit("report", "--share", tmp_path / "again.tar.xz", folder)

    for path in (ARCHIVE, tmp_path / "again.tar.xz"):
        contents = lzma.decompress(path.read_bytes())
        assert not re.search(rb"/(tmp|home|root|opt|usr|work)/|PATH|GPU-[0-9a-f]{8}", contents)
    assert "TE unproven no libte.so" in fp4audit("doctor", tmp_path / "again.tar.xz").text


@pytest.mark.parametrize(
    ("signature", "code", "line"),
    [
        ('function = "_qqtst_"\nprecision = "bf16"', 1, "current wrong read as bf16"),
        ('function = "_tst_"\nprecision = "fp8"', 1, "delayed wrong read as fp8"),
        ('function = "_Ablk128"\nrole = "gemm"', 3, "is not recognised; add its signature"),
    ],
)
def test_the_users_signatures_are_tried(tmp_path, signature, code, line):
    (tmp_path / "fp4audit.toml").write_text(f"[[kernel]]\n{signature}\n")

    result = fp4audit("doctor", ARCHIVE, cwd=tmp_path)

    assert (result.code, line in result.text) == (code, True), result.stdout


def test_the_users_waivers_hide_nothing(tmp_path):
    waiver = 'expect = "nvfp4"\n[[allow]]\nmodules = ["*"]\nreason = "none"\n'
    (tmp_path / "fp4audit.toml").write_text(waiver)

    assert fp4audit("doctor", ARCHIVE, cwd=tmp_path).code == 0


def blind_to_graphs(findings):
    return [each for each in findings if "graphed" not in each.where.modules[0]]


def blind_to_wgrad(findings):
    return [replace(f, where=replace(f.where, passes=("fprop", "dgrad"))) for f in findings]


def alarmed_by(*modules):
    return lambda findings: [*findings, Finding("", "a false alarm", Where(modules))]


@pytest.mark.parametrize(
    ("spoil", "line"),
    [
        (blind_to_graphs, "block wrong the fallback of block.graphed.in_bf16 did not fail"),
        (blind_to_wgrad, "current wrong the fallback of current.dense.in_bf16 did not fail"),
        (alarmed_by("block.grouped.in_block"), "block wrong block.grouped.in_block should pass"),
        (alarmed_by(), "verdict wrong precision-fallback: a false alarm"),
    ],
)
def test_a_wrong_verdict_fails(folder, monkeypatch, spoil, line):
    check = precision_fallback.check
    monkeypatch.setattr(precision_fallback, "check", lambda case: spoil(list(check(case))))

    code, text = examined(folder)

    assert (code, line in text) == (1, True), text


@pytest.mark.parametrize(
    ("layers", "line"),
    [
        (
            {"nvfp4.dense.in_nvfp4": "Error: no"},
            "nvfp4 unproven nvfp4.dense.in_nvfp4 failed to run",
        ),
        ({"mxfp8.graphed.in_mxfp8": ""}, "mxfp8 unproven the kernels of mxfp8.graphed.in_mxfp8"),
    ],
)
def test_a_layer_that_left_no_evidence_is_unproven(folder, layers, line):
    facts = json.loads((folder / "doctor.json").read_text())
    facts["layers"] |= layers
    (folder / "doctor.json").write_text(json.dumps(facts))

    code, text = examined(folder)

    assert (code, line in text, "current ok" in text) == (3, True, True), text


@pytest.mark.parametrize(
    ("errors", "code", "line"),
    [
        ((0.04, 0.04, 0.04), 0, "numbers ok 3 GEMMs match their recipes"),
        ((0.04, 0.9, 0.04), 1, "numbers wrong current.dense.in_current, Fprop: error 0.900"),
        ((0.04, 0.04), 3, "numbers unproven not compared in block.dense.in_block"),
        ((), 3, "numbers unproven"),
    ],
)
def test_constructed_numbers(folder, monkeypatch, errors, code, line):
    manifest = json.loads((path := folder / "fp4audit-run.json").read_text())
    manifest["plan"]["numerics"] = True
    path.write_text(json.dumps(manifest))
    audit = audit_run(folder, Classifier())
    audit.numerics = [
        Numbers(0, f"{recipe}.dense.in_{recipe}", "fprop", error=error, recipe_error=0.04, gain=1)
        for recipe, error in zip(RECIPES, errors, strict=False)
    ]
    monkeypatch.setattr("fp4audit.doctor.examine.audit_run", lambda *_: audit)

    found, text = examined(folder)

    assert (found, line in text) == (code, True), text


def test_a_job_that_named_no_layers_proves_nothing(folder):
    (folder / "doctor.json").write_text("{}")

    assert examined(folder)[0] == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([RUNS / "compiled.tar.xz"], "`doctor` did not write it"),
        (["missing.tar.xz"], "missing.tar.xz"),
        ([ROOT / "README.md"], "README.md"),
        ([ROOT / "docs"], "docs"),
        (["--python", "venv/bin/pyton"], "venv/bin/pyton: no such program"),
        (["--share", "run.zip"], "must end in .tar.xz"),
        (["--share", "again.tar.xz", ARCHIVE], "packed already"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, arguments, cause):
    result = fp4audit("doctor", *arguments, cwd=tmp_path)

    assert (result.code, cause in " ".join(result.stderr.split())) == (2, True), result.stderr
