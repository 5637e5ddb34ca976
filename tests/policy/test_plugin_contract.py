"""What a plugin may rely on."""

from support import fp4audit, real

PLUGIN = '''"""Uses all that a plugin may."""
from fp4audit import Audit, Finding, Gap, Settings, Unjudged, Where
RULE = "pinned"
DEFAULTS = {"severity": "error", "fewest": 1}
def check(audit, settings):
    assert (type(audit), type(settings)) == (Audit, Settings)
    high = [gemm for gemm in audit.gemms if gemm.executed == "bf16"]
    yield Finding(RULE, f"at least {settings.of(RULE)['fewest']}", Where.of(high), fix="a fix")
    yield Gap("a gap", "its fix")
    yield Unjudged("a reason")
'''


def test_the_plugin_contract(tmp_path):
    (tmp_path / "pinned.py").write_text(PLUGIN)
    (package := tmp_path / "pinned-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: pinned\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[fp4audit.checks]\npinned = pinned\n")
    (tmp_path / "fp4audit.toml").write_text("[rules.pinned]\nfewest = 2\n")
    options = ("--format", "json", real("clean_current"))

    result = fp4audit("report", *options, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})

    (finding,) = result.findings("pinned")
    assert (result.code, finding["severity"], finding["message"]) == (1, "error", "at least 2")
    assert (finding["modules"], finding["fix"]) == (["lm_head"], "a fix")
    assert (result.gaps, result.json["unjudged"]["pinned"]) == ("a gap its fix", "a reason")
