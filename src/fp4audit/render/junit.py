"""A report as JUnit XML: one test case for each rule, under a name that never changes."""

from typing import TextIO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fp4audit.render import summary
from fp4audit.render.escaping import printable, write_markup
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report


def write(report: Report, out: TextIO) -> None:
    findings = summary.findings_and_gaps(report)
    cases = [
        _case(report, rule, [each for each in findings if each.rule == rule])
        for rule in summary.manual_pages(report)
    ]
    outcomes = [child.tag for case in cases for child in case]
    counts = {
        "name": "fp4audit",
        "tests": str(len(cases)),
        "failures": str(outcomes.count("failure")),
        "errors": str(outcomes.count("error")),
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, skipped=str(outcomes.count("skipped")))
    suite.extend([_properties(report), *cases])
    if notes := [printable(note.message) for note in report.audit.notes]:
        SubElement(suite, "system-out").text = "\n".join(notes)
    indent(root)
    write_markup(f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}', out)


def _properties(report: Report) -> Element:
    run, coverage = report.audit.run, report.coverage
    values = {
        "verdict": report.verdict,
        "summary": summary.reason(report),
        "numbers_judged": None if coverage.share is None else str(coverage.share),
        "precision_only": str(coverage.precision_only).lower(),
        "requested": report.intent.default.precision,
        "command": run.command,
        "gpu": run.gpu,
        "constructed": run.constructed,
        "rehearsal": summary.rehearsed(report.audit),
    }
    properties = Element("properties")
    for name, value in values.items():
        if value:
            SubElement(properties, "property", name=name, value=printable(value))
    return properties


def _case(report: Report, rule: str, findings: list[Finding]) -> Element:
    case = Element("testcase", classname="fp4audit", name=printable(rule))
    failing_severities = report.settings.failing_severities
    failing = [finding for finding in findings if finding.severity in failing_severities]
    if failing:
        tag = "error" if rule == summary.MISSING_EVIDENCE else "failure"
        outcome = SubElement(case, tag, type=printable(rule), message=printable(failing[0].message))
        outcome.text = _text(report, failing)
    elif rule in report.unjudged:
        SubElement(case, "skipped", message=printable(report.unjudged[rule]))
    elif report.gaps:
        # A rule that found nothing in part of a run has not passed.
        SubElement(case, "skipped", message="evidence is missing")
    if others := [finding for finding in findings if finding not in failing]:
        SubElement(case, "system-out").text = _text(report, others)
    return case


def _text(report: Report, findings: list[Finding]) -> str:
    return "\n\n".join(f"{f.severity}: {summary.paragraph(f, report.audit)}" for f in findings)
