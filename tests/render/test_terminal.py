"""The report as a terminal and a pipe get it."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from output_support import replicated, with_markup_everywhere
from support import FP4AUDIT, fp4audit, real, saved

NARROW = {"COLUMNS": "80"}
COLOUR = re.compile(r"\x1b\[(\d;)?3\d")


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    env = inherited | NARROW | {"TERM": "xterm"} | variables
    output = b""
    with subprocess.Popen([*FP4AUDIT, *arguments], stdout=theirs, env=env):
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # noqa: PTH123
            while chunk := screen.read(4096):
                output += chunk
    return output.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("name", ["outside_autocast", "torch_checkpoint", "two_ranks", "deep"])
def test_a_pipe_gets_plain_lines_that_fit(name):
    lines = fp4audit("report", real(name), env=NARROW).stdout.splitlines()

    assert 10 < len(lines) <= 60
    assert not [line for line in lines if len(line) > 80 or line.endswith(" ") or "\x1b" in line]


@pytest.mark.parametrize("name", ["outside_autocast", "torch_checkpoint", "two_ranks"])
def test_layer_cause_and_fix_are_on_the_first_screen(name):
    screen = fp4audit("report", real(name), env=NARROW).stdout.splitlines()[:24]

    assert {"layers", "cause", "fix"} <= {line[:12].strip() for line in screen}


def test_colour_is_for_terminals_that_want_it(tmp_path):
    path = real("outside_autocast")

    coloured = on_a_terminal("report", "-o", tmp_path / "report.txt", path, FORCE_COLOR="1")

    assert COLOUR.search(coloured)
    assert not COLOUR.search(on_a_terminal("report", path, NO_COLOR="1"))
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == (tmp_path / "report.txt").read_text()


def test_a_thousand_ranks_fit_in_sixty_lines(tmp_path):
    audit = replicated("small_gemms", 1024, range(5, 1024, 8), "layers.1.")

    result = fp4audit("report", saved(audit, tmp_path), env=NARROW)

    assert result.code == 1
    assert len(result.stdout.splitlines()) <= 60
    assert "error[rank-mismatch]" in result.text
    assert "layers.1.layernorm_mlp on rank 5, 13, 21 and 125 more" in result.text


@pytest.mark.parametrize("columns", [20, 41, 57, 80])
def test_wrapping_starts_no_workflow_command(tmp_path, columns):
    path = saved(with_markup_everywhere(), tmp_path)

    result = fp4audit("report", path, env={"COLUMNS": str(columns)})

    assert "\\::" in result.stdout
    assert not re.search(r"^\s*::|##\[", result.stdout, re.MULTILINE)


def test_text_needs_nothing_that_draws_a_page():
    result = fp4audit("report", real("deep"), env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported = set(re.findall(r"(?m)\| +(\w+)$", result.stderr))
    assert "rich" in imported
    assert not imported & {"numpy", "jinja2"}
