"""The jobs of examples/gradients, and what a report on each must say."""

from support import EXAMPLES, ROOT

from fp4audit.data import tomllib

FOLDER = EXAMPLES / "gradients"
AUDITS = ROOT / "tests" / "data" / "gradients"
CASES = tomllib.loads((FOLDER / "expected.toml").read_text())


def assert_expected(name, result):
    wanted, findings = CASES[name].get("errors", {}), result.json["findings"]
    causes = {each["rule"]: each["cause"] for each in findings if each["severity"] == "error"}

    assert causes.keys() == wanted.keys()
    assert all(part in causes[rule] for rule, part in wanted.items()), causes
    assert result.code == (1 if wanted else 0), result.gaps
    assert wanted or result.json["numbers_judged"] == 1
    assert wanted or not result.findings("out-of-range") + result.findings("lossy-accumulation")
