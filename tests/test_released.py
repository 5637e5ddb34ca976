"""A program written against the release keeps working: things may be added, never changed."""

import json
import lzma
import re

import pytest
from released import FOLDER, outputs, surface
from support import fp4audit, real

from fp4audit.data import tomllib

OUTPUTS = json.loads(lzma.decompress((FOLDER / "outputs.json.xz").read_bytes()))
CORRECTIONS = tomllib.loads((FOLDER / "corrections.toml").read_text()).get("correction", [])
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


def lost(old, new, place=""):
    """The places where `new` lacks or alters something of `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from lost(value, new.get(key, "is gone"), f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list):
        added = new[len(old) :]
        # A further parameter harms no caller if it has a default.
        is_harmless = place.endswith("positional") and all(default for *_, default in added)
        if len(new) < len(old) or (added and not is_harmless):
            yield f"{place}: {len(old)} entries, now {len(new)}"
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from lost(*pair, f"{place}/{index}")
    elif new != (pytest.approx(old, rel=1e-9) if isinstance(old, float) else old):
        yield f"{place}: was {old!r}, now {new!r}"


def test_the_comparison_notices_a_loss_and_allows_growth():
    old = {"key": 1, "rows": [{"a": 1}], "positional": [["x", "kind", False]]}
    grown = {"key": 1, "more": 2, "rows": [{"a": 1, "b": 2}]}
    grown["positional"] = [*old["positional"], ["y", "kind", "None"]]
    broken = {"rows": [{"a": 2}, {}], "positional": [*old["positional"], ["y", "kind", False]]}

    assert (list(lost(old, grown)), len(list(lost(old, broken)))) == ([], 4)


def test_names_members_rows_and_flags():
    assert list(lost(json.loads((FOLDER / "surface.json").read_text()), surface())) == []


@pytest.mark.parametrize("command", OUTPUTS)
def test_output(command):
    meant = [row["place"] for row in CORRECTIONS if re.search(row["command"], command)]

    changes = lost(OUTPUTS[command], outputs(command))

    assert [change for change in changes if not any(re.match(p, change) for p in meant)] == []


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
