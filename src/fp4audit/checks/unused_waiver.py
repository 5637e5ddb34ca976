"""A waiver matches no layer, or silences nothing.

Once its fault is mended, a waiver only stands ready to hide the fault's return. Each of its
patterns is judged by itself.

Timings vary from run to run, so a waiver for a rule that rests on them is reported only if it
matches no layer. So is one for a rule of `compare`. Nothing is reported for a run whose evidence is
short.
"""

from collections.abc import Iterator

from fp4audit.checks.unmatched_pattern import findings_on, unmatched
from fp4audit.toml_text import toml_string
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import Finding, Results
from fp4audit.verdict.judge import Report

RULE = "unused-waiver"


def check(case: Case) -> Results:
    yield from findings_on(RULE, case.settings.waivers, case)


def review(report: Report) -> Iterator[Finding]:
    waivers, unjudged = report.settings.waivers, report.unjudged
    # A run that shows too little may just not have reached what a waiver is for.
    if report.gaps or RULE in unjudged or not waivers:
        return
    accounted_for = {*report.waivers.used, *unmatched(waivers, report.audit)}
    steady = {rule.RULE for rule in report.rules if not getattr(rule, "TIMED", False)}
    for waiver in waivers:
        if waiver.rule and (waiver.rule not in steady or waiver.rule in unjudged):
            continue
        for pattern in waiver.modules:
            if (waiver, pattern) not in accounted_for:
                yield Finding(
                    RULE,
                    f"the waiver of {toml_string(pattern.text)} silences nothing",
                    evidence=(f"written in {waiver.origin}: {waiver.reason}",),
                    fix="remove it",
                )
