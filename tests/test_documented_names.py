"""Every name that the manual shows exists. The names are read from the manual's own pages."""

import dataclasses
import inspect
import json
import re
from importlib.resources import files

import click
import pytest
from support import ROOT, real
from support import fp4audit as run

import fp4audit
from fp4audit.cli import main
from fp4audit.cli.rules import manual_pages

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"))
}
MANUAL = "\n".join(text for name, text in PAGES.items() if name != "CHANGELOG.md")
CONTEXT = click.Context(main)
COMMANDS = {name: main.get_command(CONTEXT, name) for name in main.list_commands(CONTEXT)}
FLAGS = {
    name: {flag for each in command.get_params(CONTEXT) for flag in each.opts + each.secondary_opts}
    for name, command in COMMANDS.items()
}
# The other pages speak mostly of the frameworks' flags.
OWN_PAGES = (
    "bench",
    "check",
    "compare",
    "doctor",
    "guide",
    "kernels",
    "outputs",
    "policy",
    "traces",
)
FLAGS_OF_JOBS = {"--fp8-param-gather", "--hub-token"}


def table(page, heading):
    """The rows of the page's table whose first column has this heading, as lists of cells."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGES[page], re.MULTILINE)[1]
    return [row.strip("| ").split(" | ") for row in rows.splitlines()]


def first_column(page, heading):
    return {name for row in table(page, heading) for name in re.findall("`(.+?)`", row[0])}


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_commands():
    assert first_column("README.md", "Command") == COMMANDS.keys()


def test_each_command_line_has_its_commands_flags():
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", MANUAL.replace("\\\n", ""), re.DOTALL))
    lines = re.findall(r"(?<![\w./-])(?<!from )fp4audit ([a-z]+)(?![:\w])([^`\n|#&]*)", code)
    assert len(lines) > 40
    for command, rest in lines:
        # A job's own arguments follow its script, or two dashes.
        own = re.split(r" -- |\.py\b", rest)[0]
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", own)) <= FLAGS[command], (command, rest)


def test_flags_in_the_text():
    paragraphs = (each for page in OWN_PAGES for each in PAGES[f"docs/{page}.md"].split("\n\n"))
    text = "\n".join(each for each in paragraphs if "nsys" not in each.lower())
    # That `bench` takes underscores too has its own test.
    shown = {flag.replace("_", "-") for flag in re.findall(r"`(--[a-z][\w.-]*)", text)}

    assert len(shown) > 20
    assert sorted(shown.difference(FLAGS_OF_JOBS, *FLAGS.values())) == []


def test_names_of_the_package():
    used = re.findall(r"(?<![\w./-])fp4audit\.(\w+)\(", MANUAL)
    imported = ", ".join(re.findall(r"from fp4audit import (.+)", MANUAL)).split(", ")

    assert {"check", "step", "Finding"} <= {*used, *imported} <= set(fp4audit.__all__)


def test_functions_and_their_parameters():
    for signature in first_column("docs/python.md", "Function"):
        name, *shown = re.findall(r"(?<![*\w])\w+", signature)
        assert set(shown) <= inspect.signature(getattr(fp4audit, name)).parameters.keys(), name


def test_members_of_a_result():
    result = fp4audit.report(real("clean_current"))
    calls = (re.findall(r"\w+", name) for name in first_column("docs/python.md", "Member"))
    shown = {name: parameters for name, *parameters in calls if name != "str"}

    assert shown.keys() == {name for name in dir(result) if not name.startswith("_")}
    for name in filter(shown.get, shown):
        assert list(inspect.signature(getattr(result, name)).parameters) == shown[name]


def test_tables_of_an_audit():
    tables = {each.name for each in dataclasses.fields(fp4audit.Audit)} - {"format"}

    assert first_column("docs/audit-file.md", "Table") == tables


def test_keys_of_a_report():
    schema = json.loads((files("fp4audit.render") / "report.schema.json").read_text())

    written = run("report", "--format", "json", real("clean_current")).json

    assert written.keys() == schema["properties"].keys() - {"error"}


@pytest.mark.parametrize(
    ("page", "heading", "arguments"),
    [
        ("compare", "Key", [real("bf16_nothing_requested"), real("clean_current")]),
        ("bench", "JSON key", [ROOT / "tests" / "data" / "formats" / "v1.bench.json"]),
    ],
    ids=["compare", "bench"],
)
def test_keys_of_other_json(page, heading, arguments):
    written = run(page, "--format", "json", *arguments).json

    assert first_column(f"docs/{page}.md", heading) <= written.keys()
    described = " ".join(row[1] for row in table(f"docs/{page}.md", heading))
    values = {"pass", "fail", "inconclusive", "null"}
    assert set(re.findall(r"`(\w+)`", described)) - values <= keys_in(written)


@pytest.mark.parametrize("key", sorted(first_column("docs/policy.md", "Key")))
def test_keys_of_the_settings(key, tmp_path):
    """A known key is refused for its value, and so differently from an unknown one."""

    def refusal(name):
        (tmp_path / "fp4audit.toml").write_text(f"{name} = 1979-05-27")
        with pytest.raises(fp4audit.InputError) as refused:
            fp4audit.load_settings(tmp_path / "fp4audit.toml")
        return str(refused.value)

    assert "unknown key" in refusal("no_such_key")
    assert "unknown key" not in refusal(re.search(r"\w+", key)[0])


def test_rules():
    linked = set(re.findall(r"rules/([a-z-]+\d?[a-z-]*)\.md", MANUAL))
    set_or_shown = re.findall(
        r'\[rules\.([\w-]+)\]|rule = "([\w-]+)"|(?:error|warning|note)\[([\w-]+)\]', MANUAL
    )
    shown = linked.union(*set_or_shown) - {"", "RULE", "banned-scaling"}

    assert len(shown) > 10
    assert shown <= manual_pages(fp4audit.Settings()).keys()
