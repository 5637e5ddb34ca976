"""A report as SARIF 2.1.0, for code scanning."""

import hashlib
import re
from typing import TextIO
from urllib.parse import quote

from fp4audit import __version__
from fp4audit.render import manual
from fp4audit.render.escaping import to_json
from fp4audit.render.location import Location, location_of, location_of_run
from fp4audit.render.summary import findings_and_gaps, manual_pages, paragraph, reason, rehearsed
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_MOST_LOGICAL_LOCATIONS = 100


def write(report: Report, out: TextIO) -> None:
    audit, pages = report.audit, manual_pages(report)
    whole_run = location_of_run(audit)
    # GitHub ignores `suppressions`, and would keep a waived finding as an open alert.
    standing = [each for each in findings_and_gaps(report) if each not in report.waived]
    run = {
        "tool": {
            "driver": {
                "name": "fp4audit",
                "version": __version__,
                "rules": [_rule(rule, page) for rule, page in pages.items()],
            }
        },
        "invocations": [_invocation(report)],
        "results": [_result(finding, report, whole_run) for finding in standing],
        "properties": {
            "verdict": report.verdict,
            "summary": reason(report),
            "numbers_judged": report.coverage.share,
            "precision_only": report.coverage.precision_only,
            "constructed": audit.run.constructed,
        }
        | ({"rehearsal": rehearsed(audit)} if audit.rehearsal else {}),
    }
    out.write(to_json({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n")


def _rule(rule: str, page: str) -> dict[str, object]:
    summary = {"text": manual.summary(page)}
    return {
        "id": rule,
        "shortDescription": summary,
        "fullDescription": summary,
        "help": {"text": page, "markdown": page},
    }


def _invocation(report: Report) -> dict[str, object]:
    notes = [f"{rule} was not judged: {why}" for rule, why in report.unjudged.items()]
    notes += [note.message for note in report.audit.notes]
    notes += [f"{each.rule}: {paragraph(each, report.audit)}" for each in report.waived]
    return {
        # Otherwise a run that saw nothing would close the alerts of the run before it.
        "executionSuccessful": report.verdict != "inconclusive",
        "exitCode": report.exit_code,
        "toolExecutionNotifications": [
            {"level": "note", "message": _message(note)} for note in notes
        ],
    }


def _result(finding: Finding, report: Report, whole_run: Location) -> dict[str, object]:
    where = finding.where
    file, line = location_of(finding) or whole_run
    location = {
        "physicalLocation": {
            "artifactLocation": {"uri": quote(file, errors="replace")},
            "region": {"startLine": line or 1},
        },
        "logicalLocations": [
            {"fullyQualifiedName": module, "kind": "module"}
            for module in where.modules[:_MOST_LOGICAL_LOCATIONS]
        ],
    }
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message(paragraph(finding, report.audit)),
        "locations": [location],
        "partialFingerprints": {"layersAndPasses/v1": _fingerprint(finding)},
    }


def _message(text: str) -> dict[str, str]:
    """Even in a plain message, "{0}" is a placeholder and "[text](target)" a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _fingerprint(finding: Finding) -> str:
    """The same from run to run: no timing and no line number is in it."""
    where = finding.where
    identity = (finding.rule, where.modules or re.sub(r"\d", "", finding.message), where.passes)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
