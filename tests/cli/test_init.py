"""`fp4audit init`, and the gate that its map makes."""

import pytest
from cases import CASES
from support import RECORDINGS, fp4audit, recording, saved

from fp4audit.checks import RULES
from fp4audit.policy.loading import load_settings
from fp4audit.policy.settings import Settings
from fp4audit.render.policy_draft import draft
from fp4audit.verdict.judge import judge

HEALTHY, FAULTY = (RECORDINGS / f"{n}.fp4audit" for n in ("clean_current", "outside_autocast"))


def uncommented(text):
    before, _, entry = text.partition("# [[precision]]")
    return before + "[[precision]]" + entry.replace("\n# ", "\n")


def test_a_new_user_sees_a_fallback_maps_it_accepts_it_and_takes_that_back(tmp_path):
    def gate():
        return fp4audit("report", FAULTY, cwd=tmp_path)

    assert 'modules = ["layers.3.*"]' in gate().text

    written = fp4audit("init", FAULTY, cwd=tmp_path)
    text = (settings := tmp_path / "fp4audit.toml").read_text()
    assert written.code == 0
    assert "not accepted: 4 linear layers ran in BF16" in written.stderr
    assert gate().code == 1

    settings.write_text(uncommented(text))
    assert gate().code == 0

    settings.write_text(text)
    assert gate().code == 1


def test_a_map_of_what_ran_passes_that_run_and_fails_the_opposite_mistake(tmp_path):
    written = fp4audit("init", "--as-run", FAULTY, cwd=tmp_path)

    opposite = fp4audit("report", "--format", "json", HEALTHY, cwd=tmp_path)

    assert "accepted as it ran: 4 linear layers ran in BF16" in written.stderr
    assert "fails" not in written.stderr
    assert (fp4audit("report", FAULTY, cwd=tmp_path).code, opposite.code) == (0, 1)
    (finding,) = opposite.findings("unexpected-quantization")
    assert {name.split(".")[1] for name in finding["modules"]} == {"3"}


def test_a_map_in_a_subfolder_does_not_hide_the_projects_settings(tmp_path):
    (tmp_path / "fp4audit.toml").write_text('preset = "strict"')
    (inner := tmp_path / "experiments").mkdir()

    result = fp4audit("init", HEALTHY, cwd=inner)

    assert (result.code, list(inner.iterdir())) == (2, [])
    assert "would hide the settings in ../fp4audit.toml" in result.stderr
    (inner / ".git").mkdir()
    assert fp4audit("init", HEALTHY, cwd=inner).code == 0


def test_a_map_gates_drift_in_both_directions(tmp_path):
    fp4audit("init", HEALTHY, cwd=tmp_path)
    audit = recording("clean_current")
    for gemm in audit.gemms:
        gemm.executed = gemm.dispatched = "fp8"
    quantized_head = saved(audit, tmp_path, "the head in FP8")

    def errors(path):
        findings = fp4audit("report", "--format", "json", path, cwd=tmp_path).json["findings"]
        return [finding["rule"] for finding in findings if finding["severity"] == "error"]

    assert errors(HEALTHY) == []
    assert errors(RECORDINGS / "bf16_nothing_requested.fp4audit") == ["precision-fallback"]
    assert errors(quantized_head) == ["unexpected-quantization"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["exit"] != 3])
def test_a_runs_own_map_changes_none_of_its_findings(tmp_path, name):
    def complaints(report):
        return [(each.rule, each.where) for each in report.findings if each.severity != "note"]

    words = CASES[name]["run"].split()
    before = judge(recording(name), Settings(words[1] if words[0] == "--expect" else None), RULES)
    (path := tmp_path / "fp4audit.toml").write_text(draft(before, None))

    after = judge(before.audit, load_settings(path), RULES)

    assert (after.verdict, complaints(after)) == (before.verdict, complaints(before))


def test_the_map_of_80_blocks_is_short():
    text = fp4audit("init", "-o", "-", RECORDINGS / "deep.fp4audit").stdout

    assert "layers.{0-79}." in text
    assert len(text.splitlines()) < 20


def test_odd_module_names_stay_text(tmp_path):
    audit = recording("outside_autocast")
    for each in (*audit.gemms, *audit.layers):
        each.module = each.module.replace("proj", 'p"]\n[[allow]]\\ {*,é}\x1b')
    path = saved(audit, tmp_path, "odd module names")

    fp4audit("init", path, cwd=tmp_path)

    findings = fp4audit("report", "--format", "json", path, cwd=tmp_path).json["findings"]
    errors = [(f["rule"], len(f["modules"])) for f in findings if f["severity"] == "error"]
    assert errors == [("precision-fallback", 4)]


@pytest.mark.parametrize("existing", ["fp4audit.toml", "pyproject.toml"])
def test_existing_settings_are_left_alone(tmp_path, existing):
    (tmp_path / existing).write_text("[tool.fp4audit]\n")

    result = fp4audit("init", HEALTHY, cwd=tmp_path)

    assert (result.code, existing in result.stderr) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[tool.fp4audit]\n"]


def test_no_map_is_written_from_a_crashed_run(tmp_path):
    result = fp4audit("init", RECORDINGS / "nvfp4_crashes_on_hopper.fp4audit", cwd=tmp_path)

    assert (result.code, "missing evidence" in result.stderr) == (3, True)
    assert not list(tmp_path.iterdir())
