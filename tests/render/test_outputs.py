"""JSON, SARIF, JUnit, Markdown and GitHub Actions, through the command line."""

import json
import os
import re
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from output_support import (
    MARKUP,
    empty,
    in_every_format,
    waive,
    with_markup_everywhere,
)
from support import EXAMPLES, ROOT, fp4audit, real, recording, saved
from traces import export_of

from fp4audit.audit.model import Gap
from fp4audit.render.formats import REPORT

SCHEMA = json.loads((files("fp4audit.render") / "report.schema.json").read_text())
VERDICTS = {0: "pass", 1: "fail", 3: "inconclusive"}
ON_GITHUB = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
CASES = {
    "healthy": (0, lambda _: real("clean_current")),
    "warnings": (0, lambda _: real("deep")),
    "fallback": (1, lambda _: real("outside_autocast")),
    "two ranks": (1, lambda _: real("two_ranks")),
    "crash": (3, lambda _: real("nvfp4_crashes_on_hopper")),
    "nothing requested": (3, lambda _: real("bf16_nothing_requested")),
    "empty": (3, lambda folder: saved(empty(), folder)),
    "healthy trace": (0, lambda folder: export_of("te_fp8_healthy", folder)),
    "markup": (1, lambda folder: saved(with_markup_everywhere(), folder)),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each case is judged once, as if under GitHub Actions."""
    done = {}

    def of(name):
        if name not in done:
            folder = tmp_path_factory.mktemp("outputs")
            result, texts = in_every_format(CASES[name][1](folder), folder, env=ON_GITHUB)
            done[name] = result, texts | {"summary": (folder / "summary.md").read_text()}
        return done[name]

    return of


def commands(output):
    """The lines that GitHub's runner would obey."""
    lines = re.split(r"\r\n?|\n", output)
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


def closed(schema):
    """The schema with no room for keys that it does not describe."""
    definitions = {
        name: each | {"additionalProperties": False} if "required" in each else each
        for name, each in schema["$defs"].items()
    }
    return schema | {"additionalProperties": False, "$defs": definitions}


def sarif_run(texts):
    (only,) = json.loads(texts["sarif"])["runs"]
    return only


def outcomes(texts):
    cases = ElementTree.fromstring(texts["xml"]).iter("testcase")
    return {case.get("name"): [child.tag for child in case] for case in cases}


@pytest.mark.parametrize("name", CASES)
def test_every_format_gives_the_verdict(run, name):
    result, texts = run(name)
    verdict = VERDICTS[result.code]
    suite = ElementTree.fromstring(texts["xml"]).find("testsuite")
    errors = [each for each in sarif_run(texts)["results"] if each["level"] == "error"]

    assert result.code == CASES[name][0]
    assert json.loads(texts["json"])["verdict"] == verdict
    assert texts["txt"].splitlines()[-1].startswith(verdict.upper())
    assert texts["md"].startswith(f"## fp4audit {verdict.upper()}")
    assert f">{verdict.upper()}</span>" in texts["html"]
    assert texts["summary"].strip() == texts["md"].strip()
    is_red = verdict != "pass"
    assert (int(suite.get("failures")) + int(suite.get("errors")) > 0) == is_red
    assert bool(errors) == is_red
    assert any(line.startswith("::error ") for line in commands(result.stderr)) == is_red


@pytest.mark.parametrize("name", CASES)
def test_json_meets_its_schema(run, name):
    jsonschema.validate(json.loads(run(name)[1]["json"]), closed(SCHEMA))


def test_json_of_an_error_meets_the_schema_and_a_bare_verdict_does_not():
    result = fp4audit("report", "--format", "json", "no-such-file")

    assert result.code == 2
    jsonschema.validate(result.json, closed(SCHEMA))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(result.json | {"verdict": "pass"}, SCHEMA)


@pytest.mark.skipif("SARIF_SCHEMA" not in os.environ, reason="SARIF_SCHEMA names no schema")
@pytest.mark.parametrize("name", CASES)
def test_sarif_meets_the_official_schema(run, name):
    schema = json.loads(Path(os.environ["SARIF_SCHEMA"]).read_text())

    jsonschema.validate(json.loads(run(name)[1]["sarif"]), schema)


@pytest.mark.parametrize("name", CASES)
def test_each_sarif_result_has_a_rule_and_a_file(run, name):
    sarif = sarif_run(run(name)[1])
    rules = {rule["id"] for rule in sarif["tool"]["driver"]["rules"]}

    assert sarif["results"] or name == "healthy trace"
    for result in sarif["results"]:
        assert result["ruleId"] in rules
        uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
        assert re.fullmatch(r"[\w%./~-]+", uri, re.ASCII)


@pytest.mark.parametrize("format_name", REPORT)
def test_standard_output_is_the_document_alone(run, tmp_path, format_name):
    path = real("outside_autocast")
    suffix = {"text": "txt", "junit": "xml", "markdown": "md"}.get(format_name, format_name)

    result = fp4audit("report", "--format", format_name, path, cwd=tmp_path, env=ON_GITHUB)

    assert result.code == 1
    assert result.stdout == run("fallback")[1][suffix]


@pytest.mark.parametrize(
    "arguments",
    [
        ("report", real("two_ranks")),
        ("report", real("stale_transpose")),
        ("compare", real("bf16_nothing_requested"), real("clean_current")),
        ("bench", ROOT / "tests/data/bench/clean_bf16.bench.json", "--total-steps", 9000),
    ],
    ids=["ranks", "numbers", "compare", "bench"],
)
def test_a_page_has_every_figure_of_the_text(tmp_path, arguments):
    figure = re.compile(r"[+-]?\d[\d,]*\.\d+[%x]?|\d+%")

    result = fp4audit(*arguments, "-o", tmp_path / "page.html")

    body = (tmp_path / "page.html").read_text().partition("<main>")[2]
    in_text = set(figure.findall(result.stdout))
    assert len(in_text) > 5
    assert in_text <= set(figure.findall(re.sub(r"<[^>]*>", " ", body)))


def test_a_finding_points_at_the_users_line_from_the_top_of_the_repository(tmp_path):
    job = tmp_path / "jobs"
    for folder in (job, tmp_path / ".git"):
        folder.mkdir()
    script = (EXAMPLES / "outside_autocast.py").read_text()
    (job / "outside_autocast.py").write_text(script)

    result, texts = in_every_format(real("outside_autocast"), job, env=ON_GITHUB)

    place = sarif_run(texts)["results"][0]["locations"][0]["physicalLocation"]
    line = place["region"]["startLine"]
    assert place["artifactLocation"]["uri"] == "jobs/outside_autocast.py"
    assert script.splitlines()[line - 2].strip() == "if index == 3:"
    assert commands(result.stderr)[0].startswith(
        f"::error title=fp4audit precision-fallback,file=jobs/outside_autocast.py,line={line}::4 "
    )


@pytest.mark.parametrize("name", ["crash", "nothing requested", "empty"])
def test_missing_evidence_passes_no_rule(run, name):
    texts = run(name)[1]
    cases = outcomes(texts)

    assert cases.pop("missing-evidence") == ["error"]
    assert all("skipped" in outcome for outcome in cases.values())
    assert sarif_run(texts)["invocations"][0]["executionSuccessful"] is False


def test_a_warning_fails_junit_only_if_it_fails_the_gate(run, tmp_path):
    result, texts = in_every_format(real("deep"), tmp_path, "--fail-on", "warning")

    assert outcomes(run("warnings")[1])["host-bound"] == ["system-out"]
    assert (result.code, outcomes(texts)["host-bound"]) == (1, ["failure"])


@pytest.mark.parametrize("name", ["healthy", "healthy trace"])
def test_a_healthy_run_raises_no_alarm(run, name):
    result, texts = run(name)

    assert not commands(result.stderr)
    assert "!BF16" not in texts["txt"] + texts["md"]
    assert 'class="hatched"' not in texts["html"]


def test_a_waived_fallback_is_shown_as_such(tmp_path):
    waive(tmp_path, "layers.3.*")

    result, texts = in_every_format(real("outside_autocast"), tmp_path, env=ON_GITHUB)

    (waived,) = [each for each in json.loads(texts["json"])["findings"] if each["waived"]]
    run = sarif_run(texts)
    assert (result.code, len(waived["modules"])) == (0, 4)
    assert "precision-fallback" not in [each["ruleId"] for each in run["results"]]
    assert "a BF16 tail" in json.dumps(run["invocations"][0]["toolExecutionNotifications"])
    assert "1 finding waived" in texts["txt"].splitlines()[-1]
    assert "*BF16" in texts["txt"]
    assert "!BF16" not in texts["txt"]
    assert 'class="dotted"' in texts["html"]


def test_the_first_annotations_show_missing_evidence_and_each_rule(tmp_path):
    audit = recording("outside_autocast")
    audit.gaps = [Gap(f"Rank {rank} was lost.") for rank in range(20)]

    result, _ = in_every_format(saved(audit, tmp_path), tmp_path, env=ON_GITHUB)

    errors = re.findall(r"^::error title=fp4audit ([\w-]+)", result.stderr, re.M)
    assert errors == ["missing-evidence", "precision-fallback", *["missing-evidence"] * 19]


def test_no_name_or_log_line_starts_a_workflow_command(run):
    result, texts = run("markup")
    report = json.loads(texts["json"])
    serious = [each for each in report["findings"] if each["severity"] != "note"]

    assert not commands("\n".join([result.stdout, *texts.values()]))
    assert len(commands(result.stderr)) == len(serious) + len(report["gaps"])
    for line in commands(result.stderr):
        assert re.match(r"::(error|warning) title=[\w -]+(,file=[^,:]+,line=12)?::", line)
        assert "##[" not in line
    assert not re.search("[\x1b\u202e]", "".join([result.stdout, result.stderr, *texts.values()]))
    assert report["run"]["command"] == MARKUP


def test_markdown_keeps_names_as_text(run):
    page = MarkdownIt("commonmark").enable("table").render(run("markup")[1]["md"])
    outside_code = re.sub(r"<code>.*?</code>", "", page)

    assert set(re.findall(r"<(\w+)", page)) <= {
        *("h2", "h3", "p", "ul", "li", "strong", "code", "blockquote", "details", "summary"),
        *("table", "thead", "tbody", "tr", "th", "td"),
    }
    assert "@team" in page
    assert "@team" not in outside_code


def test_markdown_fits_a_comment_however_many_findings_there_are(tmp_path):
    audit = recording("deep")
    for number, gemm in enumerate(audit.gemms):
        gemm.executed = gemm.dispatched = "bf16"
        gemm.backward_override, gemm.kernel = None, f"kernel_{number}"
    audit.gaps = with_markup_everywhere().gaps * 500

    result = fp4audit("report", "--format", "markdown", saved(audit, tmp_path))

    assert len(result.stdout) < 65_536
    assert re.search(r"And \d+ more findings", result.stdout)


def test_constructed_and_estimated_are_marked_in_every_format(tmp_path):
    audit = recording("bf16_fp8_expected")
    for gemm in audit.gemms:
        gemm.quantized_us = None

    path = saved(audit, tmp_path, how="references removed")
    result, texts = in_every_format(path, tmp_path, "--expect", "fp8", env=ON_GITHUB)

    for text in (*texts.values(), result.stderr):
        assert "references removed" in text
        assert "(estimated)" in text


def test_an_ascii_stream_changes_no_exit_code(tmp_path):
    audit = recording("clean_current")
    audit.run.command = MARKUP
    path, ascii_only = saved(audit, tmp_path), {"PYTHONIOENCODING": "ascii"}

    results = [fp4audit("report", "--format", name, path, env=ascii_only) for name in REPORT]

    assert [result.code for result in results] == [0] * len(REPORT)


def test_a_step_summary_that_cannot_be_written_changes_no_exit_code(tmp_path):
    env = ON_GITHUB | {"GITHUB_STEP_SUMMARY": str(tmp_path)}

    result = fp4audit("report", real("clean_current"), env=env)

    assert result.code == 0
    assert "cannot write the step summary" in result.stderr


def test_nothing_is_published_outside_github(tmp_path):
    env = ON_GITHUB | {"GITHUB_ACTIONS": ""}

    result = fp4audit("report", real("outside_autocast"), cwd=tmp_path, env=env)

    assert (result.code, commands(result.stderr), list(tmp_path.iterdir())) == (1, [], [])
