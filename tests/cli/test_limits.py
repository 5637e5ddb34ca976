"""Input past a stated limit is refused in little memory, and input at the limit is taken."""

import json
import os
import resource
import subprocess

import pytest
from support import FP4AUDIT, ROOT, fp4audit, real

from fp4audit import limits

AUDIT = real("clean_current")
HUGE = "huge"  # a sparse file of 3 GB
SETTINGS = {
    "dotted key": ".".join(["a"] * 20_000) + " = 1",
    "long number": "fail_on = " + "1" * 100_000,
    "many tables": "".join(f"[t{number}]\n" for number in range(limits.SETTINGS_ITEMS + 1)),
    "many stars": f'[[precision]]\nmodules = "{"*a" * 40}"\nexpect = "bf16"',
    "many ranks": 'ranks = "0-99999999"',
}


def assert_past_the_limit(folder, *arguments):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))

    done = subprocess.run(
        [*FP4AUDIT, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        preexec_fn=cap_memory,
    )
    assert (done.returncode, "past the limit" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "--rehearse", "0-8191999/8192000", "--", "true"),
        ("check", "--rehearse", "0-9999/16384", "--", "true"),
        ("report", "--ranks", "0-999999999", AUDIT),
        ("report", "--config", HUGE, AUDIT),
        ("report", "--config", "/dev/zero", AUDIT),
        ("doctor", HUGE),
        ("bench", "--shapes-only", HUGE),
        ("bench", "--shapes-only", "--shapes", "8x8x8," * (limits.BENCH_SHAPES + 1)),
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:3])),
)
def test_size_on_the_command_line(tmp_path, arguments):
    with (tmp_path / HUGE).open("wb") as file:
        file.truncate(3 * limits.GIB)

    assert_past_the_limit(tmp_path, *arguments)


@pytest.mark.parametrize("kind", SETTINGS)
def test_size_in_the_settings(tmp_path, kind):
    (tmp_path / "fp4audit.toml").write_text(SETTINGS[kind])

    assert_past_the_limit(tmp_path, "report", AUDIT)


def test_the_most_ranks_are_taken():
    result = fp4audit("report", "--format", "json", "--ranks", f"0-{limits.WORLD_SIZE - 1}", AUDIT)

    assert result.json["verdict"] == "inconclusive"


def test_the_most_patterns_are_taken(tmp_path):
    modules = [f"blocks.{number}.experts.{{0-9999}}.*" for number in range(limits.PATTERNS)]
    settings = f'[[precision]]\nmodules = {json.dumps(modules)}\nexpect = "bf16"'
    (tmp_path / "fp4audit.toml").write_text(settings)

    assert fp4audit("rules", cwd=tmp_path).code == 0


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = {
        name: limits.in_units(size) if name.endswith("_BYTES") else f"{size:,}"
        for name, size in vars(limits).items()
        if name.isupper() and name not in ("MIB", "GIB")
    }

    assert [name for name, text in stated.items() if text not in page] == []
