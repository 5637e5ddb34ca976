"""Finding and reading the settings, plugins among them."""

import pytest
from support import EXAMPLES, RECORDINGS, ROOT, fp4audit

from fp4audit.data import tomllib

FAULTY = RECORDINGS / "outside_autocast.fp4audit"
WAIVER = '[[allow]]\nmodules = ["layers.3.*"]\nreason = "Überlauf in FP8"\n'
IN_PYPROJECT = '[project]\nname = "x"\n' + WAIVER.replace("allow", "tool.fp4audit.allow")


def report(folder, *options, audit=FAULTY, env=None):
    return fp4audit("report", "--format", "json", *options, audit, cwd=folder, env=env)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "fp4audit.toml").write_text(WAIVER, encoding=encoding, newline="\r\n")

    (note,) = report(tmp_path).findings("precision-fallback")

    assert note["message"] == "4 layers waived (Überlauf in FP8)"


def test_utf8_is_never_taken_for_another_encoding(tmp_path):
    reason = "方肺懂襟" * 5
    settings = (ROOT / "tests" / "data" / "formats" / "v1.toml").read_text()
    (tmp_path / "fp4audit.toml").write_text(settings.replace("rank 1 has no recipe", reason))

    (note,) = report(tmp_path, audit=RECORDINGS / "two_ranks.fp4audit").findings(
        "precision-fallback"
    )

    assert note["message"] == f"8 layers waived ({reason})"


def test_settings_are_found_above_but_not_beyond_the_repository(tmp_path):
    (inner := tmp_path / "repository" / "scripts").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text(IN_PYPROJECT)
    (inner / "pyproject.toml").write_text("broken, and of another tool")

    assert report(inner).code == 0
    (inner.parent / ".git").mkdir()
    assert report(inner).code == 1
    assert report(inner, "--config", tmp_path / "pyproject.toml").code == 0


def test_two_files_or_a_missing_one_are_refused(tmp_path):
    (tmp_path / "pyproject.toml").write_text(IN_PYPROJECT)
    (tmp_path / "fp4audit.toml").write_text("")

    assert "both hold settings" in report(tmp_path).json["error"]
    assert "gone.toml: No such file" in report(tmp_path, "--config", "gone.toml").json["error"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('fail-on = "error"', "unknown key 'fail-on'; the nearest is 'fail_on'"),
        ('expect = "nvpf4"', "expect cannot be 'nvpf4'; the nearest is 'nvfp4'"),
        ('preset = "strikt"', "preset cannot be 'strikt'; the nearest is 'strict'"),
        ("expect = fp8", "(at line 1, column 10): expect = fp8"),
        ('expect =\u00a0"fp8"', "retype its NO-BREAK SPACE"),
        ("[rules.dgrad_slowdown]", "the nearest is 'dgrad-slowdown'"),
        ("[rules.host-bound]\nmax_idle = 0.5", "[rules.host-bound]: unknown key 'max_idle'"),
        ('[rules.host-bound]\nseverity = "warn"', "the nearest is 'warning'"),
        ("[rules.host-bound]\nmax_idle_share = 30", "must be a number from 0 to 1, not 30"),
        ("[rules.precision-fallback]\nfail_share = nan", "must be a number from 0 to 1, not nan"),
        ('[rules.nvfp4-recipe]\nhadamard_transform = "no"', "must be true or false"),
        ('[allow]\nmodules = "*"', "begin each with [[allow]]"),
        ('[[allow]]\nmodules = "*"\nreason = "..."', "[[allow]] 1: needs a 'reason'"),
        ('[[allow]]\nreason = "why"', "[[allow]] 1: needs 'modules'"),
        (WAIVER + 'passes = ["wgard"]', "the nearest is 'wgrad'"),
        (WAIVER + "passes = []", "passes is empty"),
        (WAIVER + 'rule = "fallback"', "rule cannot be 'fallback'"),
        (WAIVER + 'expect = "fp8"', "move it above the first table"),
        (WAIVER.replace("3", "{3"), "modules: 'layers.{3.*' has a stray or nested brace"),
        (WAIVER.replace("3", "{3-1}"), "the range 3-1 must rise"),
        ('[[precision]]\nmodules = [3]\nexpect = "fp8"', "a string or a list of strings"),
        ('[[precision]]\nmodules = "*"', "[[precision]] 1: needs 'expect'"),
        ('[[kernel]]\nmatch = "("\nrole = "other"', "kernel signature 1: `match` is not a regular"),
        ('[[kernel]]\nmach = "x"\nrole = "other"', "kernel signature 1: unknown key 'mach'"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(tmp_path, text, says):
    (tmp_path / "fp4audit.toml").write_text(text)

    result = fp4audit("rules", cwd=tmp_path)

    assert result.code == 2
    assert result.stderr.startswith("fp4audit: error: fp4audit.toml: ")
    assert says in result.stderr


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            '[tool.fp4-audit]\nexpect = "nvfp4"',
            "[tool.fp4-audit] is not read; write [tool.fp4audit]",
        ),
        ('[tool.fp4audti]\nfail_on = "warning"', "[tool.fp4audti] is not read"),
        ('[[tool.fp4_audit]]\npreset = "strict"', "[tool.fp4_audit] is not read"),
        ('[fp4audit]\nexpect = "nvfp4"', "[fp4audit] is not read"),
        ('["tool.fp4audit"]\npreset = "strict"', '["tool.fp4audit"] is not read'),
        ('[tools.fp4audit]\npreset = "strict"', "[tools.fp4audit] is not read"),
        ('[tool.ruff.fp4audit]\nexpect = "nvfp4"', "[tool.ruff.fp4audit] is not read"),
        ('[tool.fp4audit]\n[tool.ruff]\nexpect = "nvfp4"', "write tool.fp4audit.expect"),
        ('[tool.fp4audit]\n[[precision]]\nmodules = "*"', "write tool.fp4audit.precision"),
        ('[tool.fp4audit]\n[rules.host-bound]\nseverity = "error"', "write tool.fp4audit.rules"),
        (WAIVER, "write tool.fp4audit.allow"),
        (WAIVER.replace("allow", "tool.allow"), "tool.allow is not read"),
        ('[tool.fp4audit]\n[tool.rules.host-bound]\nseverity = "error"', "tool.rules is not read"),
    ],
)
def test_a_misplaced_table_in_pyproject_is_refused(tmp_path, text, says):
    (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "model"\n{text}')

    error = report(tmp_path).json["error"]

    assert error.startswith("pyproject.toml: ") and says in error


def test_other_mentions_and_other_tools_settings_are_left_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\ndependencies = ["fp4audit"]\n'
        '[project.entry-points."fp4audit.checks"]\nrules = "mine"\n'
        '[tool.uv.sources]\nfp4audit = { path = "../fp4audit" }\n'
        "[tool.coverage.report]\nprecision = 2\n"
        '[tool.fp4audit-plugin]\nallow = ["x"]\n'
    )
    for name in ("fp4audit-ci.toml", "fp4audit.json", "audit.toml"):
        (tmp_path / name).write_text("")

    result = report(tmp_path)

    assert (result.code, result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        (".fp4audit.toml", 2),
        ("fp4-audit.toml", 2),
        ("fp4audit.toml.txt", 2),
        ("fp4audit.yaml", 1),
        (".config/fp4audit.toml", 2),
    ],
)
def test_a_file_with_nearly_the_name_is_not_ignored_silently(tmp_path, name, code):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(WAIVER)

    result = report(tmp_path)

    assert (result.code, result.stderr.count(f"{name} is not read")) == (code, 1)
    assert report(tmp_path, "--config", name).code == 0


def test_a_file_that_hides_another_says_so(tmp_path):
    (inner := tmp_path / "experiments").mkdir()
    (inner / "fp4audit.toml").write_text(WAIVER)
    assert report(inner).stderr == ""

    (tmp_path / "fp4audit.toml").write_text('preset = "strict"')

    assert report(inner).stderr.count("instead of ../fp4audit.toml") == 1


def test_a_mistake_stops_check_before_the_job_starts(tmp_path):
    (tmp_path / "bad.toml").write_text("expct = 1")

    result = fp4audit("check", "--config", "bad.toml", "--", "touch", "started", cwd=tmp_path)

    assert result.code == 2
    assert not (tmp_path / "started").exists()


def test_not_a_number_is_no_allowance(tmp_path):
    assert report(tmp_path, "--allow-high-precision", "nan").code == 2


def with_plugin(folder, source):
    """The environment in which the example plugin is installed, with this source."""
    project = tomllib.loads((EXAMPLES / "plugin" / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    ((name, module),) = entries.items()
    (info := folder / "site" / "plugin-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    (info.parent / f"{module}.py").write_text(source)
    return {"PYTHONPATH": str(info.parent)}


def test_a_plugin_is_a_rule_like_any_other(tmp_path):
    env = with_plugin(tmp_path, (EXAMPLES / "plugin" / "banned_scaling.py").read_text())
    delayed, settings = RECORDINGS / "clean_delayed.fp4audit", tmp_path / "fp4audit.toml"

    result = report(tmp_path, audit=delayed, env=env)
    assert (result.code, len(result.findings("banned-scaling")[0]["modules"])) == (1, 16)
    assert "banned-scaling (error)\n    A layer uses" in fp4audit("rules", env=env).stdout
    for text in (
        '[[allow]]\nmodules = "*"\nrule = "banned-scaling"\nreason = "until the upgrade"',
        '[rules.banned-scaling]\nscaling = "block"',
    ):
        settings.write_text(text)
        assert report(tmp_path, audit=delayed, env=env).code == 0
        assert report(tmp_path, audit=delayed).code == 2


@pytest.mark.parametrize(
    ("source", "code", "says"),
    [
        ("import nothing_of_this_name", 2, "cannot be loaded"),
        ("RULE = 'mine'", 2, "needs a function check"),
        ("RULE = 'host-bound'\ncheck = print", 2, "takes the name of another rule"),
        ("RULE = 'mine'\ndef check(audit, settings): raise SystemExit(0)", 3, "mine broke"),
        ("RULE = 'mine'\ndef check(audit, settings): yield 'bad'", 3, "which is no Finding"),
    ],
)
def test_a_broken_plugin_is_never_a_pass(tmp_path, source, code, says):
    healthy = RECORDINGS / "clean_current.fp4audit"

    result = report(tmp_path, audit=healthy, env=with_plugin(tmp_path, source))

    assert result.code == code
    assert says in result.stdout
