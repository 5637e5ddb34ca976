"""What users read, for real recordings. UPDATE=1 writes the snapshots anew; read their diff."""

import os
import shlex

import pytest
from support import ROOT, fp4audit

FOLDER = ROOT / "tests" / "data" / "snapshots"
RECORDINGS, NUMERICS = "examples/recordings", "tests/data/numerics"
COMMANDS = {
    "pass.txt": f"report {RECORDINGS}/numerics_current.fp4audit",
    "precision_only.txt": f"report {RECORDINGS}/small_gemms.fp4audit",
    "fallback.txt": f"report {RECORDINGS}/outside_autocast.fp4audit",
    "fallback.md": f"report --format markdown {RECORDINGS}/outside_autocast.fp4audit",
    "wrong_numbers.txt": "report examples/demos/margin.fp4audit.xz",
    "unjudged.txt": f"report {NUMERICS}/graphs.fp4audit.xz",
    "unjudged.xml": f"report --format junit {NUMERICS}/graphs.fp4audit.xz",
    "crash.txt": f"report {RECORDINGS}/nvfp4_crashes_on_hopper.fp4audit",
    "crash.json": f"report --format json {RECORDINGS}/nvfp4_crashes_on_hopper.fp4audit",
    "trace.txt": "report tests/data/traces/te_fp8_one_layer_bf16.sqlite.xz",
    "compare.txt": "compare tests/data/bench/clean_bf16.fp4audit "
    f"{RECORDINGS}/clean_current.fp4audit",
    "bench.txt": "bench tests/data/bench/small_gemms.bench.json",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_output(name):
    plain = {"COLUMNS": "100", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    result = fp4audit(*shlex.split(COMMANDS[name]), cwd=ROOT, env=plain)
    assert result.stdout, result.stderr
    if os.environ.get("UPDATE"):
        (FOLDER / name).write_text(result.stdout, encoding="utf-8")

    snapshot = (FOLDER / name).read_text(encoding="utf-8")

    assert result.stdout == snapshot, "if this is meant: UPDATE=1 pytest -k snapshots"


def test_every_snapshot_has_its_command():
    assert {path.name for path in FOLDER.iterdir()} == COMMANDS.keys()
