"""Annotations and a step summary, when running under GitHub Actions."""

import os
import sys
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

from fp4audit.render import formats
from fp4audit.render.escaping import printable
from fp4audit.render.location import location_of
from fp4audit.render.summary import MISSING_EVIDENCE, findings_and_gaps, paragraph
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report

_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def publish(report: Report) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    # The runner reads both streams, and standard output may be a document.
    sys.stdout.flush()
    by_rule: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings_and_gaps(report):
        if finding.severity != "note":
            by_rule[finding.rule].append(finding)
    # A step shows ten of each severity, so missing evidence comes first and the rules take turns.
    missing = by_rule.pop(MISSING_EVIDENCE, [])
    for finding in filter(None, chain.from_iterable(zip_longest(missing, *by_rule.values()))):
        print(_annotation(finding, report), file=sys.stderr)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write("\n")
                formats.write(report, formats.REPORT, "markdown", file)
        except OSError as error:
            print(f"fp4audit: cannot write the step summary: {error.strerror}", file=sys.stderr)


def _annotation(finding: Finding, report: Report) -> str:
    file, line = location_of(finding) or (None, None)
    values = {"title": f"fp4audit {finding.rule}", "file": file, "line": line}
    properties = ",".join(
        f"{name}={printable(str(value)).translate(_PROPERTY_ESCAPES)}"
        for name, value in values.items()
        if value
    )
    message = paragraph(finding, report.audit).translate(_MESSAGE_ESCAPES)
    return f"::{finding.severity} {properties}::{message}"
