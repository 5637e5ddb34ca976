"""What `nsys profile` is started with."""

import json
import sys
import tarfile

import pytest
from scripts import write
from support import RUNS, fp4audit, needs_nsys

NEW, OLD = "'cuda', 'cuda-sw', 'nvtx'", "'cuda', 'cuda-hw', 'nvtx'"
# A stand-in that tells what it traces, and notes what it is given.
NSYS = """#!/bin/sh
[ "$2" = --help ] && echo "Possible values are {apis}" && exit
echo "$@"
"""


def check(folder, *options):
    command = ("--format", "json", "--keep-trace", "--save", "run.fp4audit", *options)
    return fp4audit("check", *command, "--", sys.executable, "-c", "pass", cwd=folder)


@pytest.mark.parametrize(
    ("apis", "given", "trace", "in_hardware"),
    [
        (NEW, [], "cuda-sw,nvtx", False),
        (OLD, [], "cuda,nvtx", False),
        (NEW, ["--trace=cuda,nvtx,osrt", "--sample=cpu"], "cuda,nvtx,osrt", True),
        (OLD, ["--trace=nvtx,cuda-hw", "--cuda-flush-interval=100"], "nvtx,cuda-hw", True),
    ],
)
def test_software_tracing_is_chosen_where_there_is_a_choice(
    tmp_path, apis, given, trace, in_hardware
):
    write(tmp_path, "nsys", NSYS.format(apis=apis)).chmod(0o755)

    check(tmp_path, "--nsys", "nsys", *(f"--nsys-option={option}" for option in given))

    options = (tmp_path / "run.trace/nsys.log").read_text().partition(" /bin/sh")[0].split()
    names = [option.partition("=")[0] for option in options]
    manifest = json.loads((tmp_path / "run.trace/fp4audit-run.json").read_text())
    assert {f"--trace={trace}", *given} <= set(options)
    assert len(names) == len(set(names))
    assert "--export" not in names  # nsys would hold every rank for as long as that takes
    assert manifest["hardware_tracing"] is in_hardware


@pytest.mark.parametrize("command", [("check", "true"), ("doctor",)], ids=["check", "doctor"])
@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--output=mine", "depends on --output"),
        ("--dura=5", "depends on --duration"),
        ("--cuda-graph-trace=graph", "depends on --cuda-graph-trace"),
        ("--trace=cuda", "needs cuda or cuda-sw, and nvtx"),
        ("--trace=nvtx,cudnn", "needs cuda or cuda-sw, and nvtx"),
        ("-s cpu", "one long option with its value"),
        ("--stats", "one long option with its value"),
    ],
)
def test_an_option_that_would_spoil_the_audit_is_refused(tmp_path, command, option, cause):
    result = fp4audit(command[0], "--nsys-option", option, *command[1:], cwd=tmp_path)

    assert (result.code, cause in " ".join(result.stderr.split())) == (2, True), result.stderr


def test_options_without_nsys_are_refused(tmp_path):
    result = check(tmp_path, "--profiler", "torch", "--nsys-option=--sample=cpu")

    assert (result.code, "--nsys-option needs nsys" in result.stderr) == (2, True)


@needs_nsys
def test_nsys_is_quoted_on_an_option_that_it_does_not_know(tmp_path):
    result = check(tmp_path, "--nsys-option=--no-such=1")

    assert (result.code, "no-such" in result.gaps) == (3, True), result.stdout


@pytest.mark.parametrize(
    ("in_hardware", "cause"), [(True, "trace cuda-sw, not cuda"), (False, "older than the driver")]
)
def test_a_run_without_kernels_is_told_the_likely_cause(tmp_path, in_hardware, cause):
    with tarfile.open(RUNS / "compiled.tar.xz") as archive:
        for member in archive:
            if member.isfile() and not member.name.endswith(".sqlite"):
                name = member.name.rpartition("/")[2]
                (tmp_path / name).write_bytes(archive.extractfile(member).read())
    manifest = tmp_path / "fp4audit-run.json"
    constructed = json.loads(manifest.read_text()) | {"hardware_tracing": in_hardware}
    manifest.write_text(json.dumps(constructed))

    result = fp4audit("report", "--format", "json", tmp_path)

    assert (result.code, cause in result.gaps) == (3, True), result.gaps
