"""Holds the report on a recorded run against expected.toml."""

import itertools
import re
import shlex
from collections import defaultdict

from support import fp4audit

from .record import CASES, HERE, HOW

RUNS = HERE.parent / "data" / "blackwell"


def layers(patterns):
    choices = ([part.split(",") for part in re.split("[{}]", each)] for each in patterns)
    return {"".join(parts) for each in choices for parts in itertools.product(*each)}


def judged(name, archive=None):
    options = shlex.split(CASES[name].get("judge", ""))
    archive = archive or RUNS / f"{name}.tar.xz"
    return fp4audit("report", "--format", "json", *options, archive, cwd=HERE)


def assert_expected(name, result):
    case, report = CASES[name], result.json
    errors = case.get("errors", {})
    unjudged = set(case.get("unjudged", []))
    assert result.code == (1 if errors else 3 if unjudged else 0)
    assert {row["unjudged"] for row in report["numerics"]} - {None} == unjudged
    assert len(report["gaps"]) == result.gaps.count("Numbers were judged") == bool(unjudged)
    assert report["run"]["constructed"] == HOW

    ran, passes = defaultdict(set), defaultdict(set)
    for gemm in report["gemms"]:
        assert gemm["dispatched"] == gemm["executed"], gemm
        ran[gemm["executed"]].add(gemm["module"])
        passes[gemm["module"]].add(gemm["pass"])
    assert ran == {precision: layers(patterns) for precision, patterns in case["ran"].items()}
    assert all(seen - {"recompute"} == {"fprop", "dgrad", "wgrad"} for seen in passes.values())

    alarms = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert len(alarms) == len(errors), alarms
    for ending, patterns in errors.items():
        (finding,) = (each for each in alarms if each["message"].endswith(ending))
        assert set(finding["modules"]) == layers(patterns)
