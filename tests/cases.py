"""The example jobs, and what a report on each must say. examples/expected.toml has the keys."""

import json
import re
from fnmatch import fnmatchcase

from support import EXAMPLES

from fp4audit.data import tomllib

CASES = tomllib.loads((EXAMPLES / "expected.toml").read_text())
# No example raises these unless it says so.
NUMERICS = {"wrong-result", "out-of-range", "weights-not-updated"}


def covers(patterns, modules):
    return all(any(fnmatchcase(module, pattern) for module in modules) for pattern in patterns)


def assert_expected(case, result):
    report = result.json

    def named(rule, key):
        return {value for finding in result.findings(rule) for value in finding[key]}

    code = case["exit"]
    if "unjudged" in case and report["precision_only"]:
        code = 0
    elif "unjudged" in case:
        assert case["unjudged"] in {row["unjudged"] for row in report["numerics"]}
        assert len(report["gaps"]) == 1, result.gaps
    verdict = {0: "pass", 1: "fail", 3: "inconclusive"}[code]
    assert (result.code, report["verdict"]) == (code, verdict), result.gaps
    assert {gemm["executed"] for gemm in report["gemms"]} >= set(case["ran"])
    assert re.search(case.get("says", ""), json.dumps(report | {"gemms": None}))

    patterns, fallen = case.get("fallback", []), named("precision-fallback", "modules")
    assert covers(patterns, fallen)
    assert not [module for module in fallen if not any(fnmatchcase(module, p) for p in patterns)]
    assert len(fallen) == case.get("count", len(fallen))
    if "requested" in case:
        assert case["requested"] in {
            g["requested"] for g in report["gemms"] if g["module"] in fallen
        }
    for key in {"passes", "ranks"} & case.keys():
        assert named("precision-fallback", key) == set(case[key])

    for rule, modules in case.get("warns", {}).items():
        assert result.findings(rule), rule
        assert covers(modules, named(rule, "modules")), rule
    quiet = [*case.get("quiet", []), *NUMERICS - case.get("warns", {}).keys()]
    assert not [rule for rule in quiet if result.findings(rule)]
