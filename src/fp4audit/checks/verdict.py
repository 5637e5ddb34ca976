"""Runs every rule over an audit and gives the verdict."""

from dataclasses import dataclass, field, replace

from fp4audit.audit.model import Audit, Gap
from fp4audit.checks import unused_waiver
from fp4audit.checks.evidence import missing_evidence, unmet_request
from fp4audit.checks.finding import Finding, Results, Rule, Unjudged
from fp4audit.checks.intent import Intent
from fp4audit.checks.registry import all_rules
from fp4audit.checks.waivers import Waivers
from fp4audit.settings import SEVERITIES, Settings

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass
class Report:
    audit: Audit
    settings: Settings
    intent: Intent
    findings: list[Finding] = field(default_factory=list)  # the most severe first
    gaps: list[Gap] = field(default_factory=list)
    unjudged: dict[str, str] = field(default_factory=dict)  # the reason for each rule
    waived: list[Finding] = field(default_factory=list)  # the notes in `findings` on waivers

    @property
    def verdict(self) -> str:
        return verdict_on(self.findings, self.gaps, self.settings)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


def verdict_on(findings: list[Finding], gaps: list[Gap], settings: Settings) -> str:
    if any(finding.severity in settings.failing_severities for finding in findings):
        return "fail"
    return "inconclusive" if gaps else "pass"


def judge(audit: Audit, settings: Settings) -> Report:
    report = Report(audit, settings, Intent(audit, settings))
    report.gaps += missing_evidence(audit, report.intent)
    waivers = Waivers(audit, settings)
    for rule in all_rules(settings):
        for result in _results(rule, audit, settings):
            if isinstance(result, Finding):
                report.findings += waivers.apply(_graded(result, rule.RULE, settings))
            elif isinstance(result, Gap):
                report.gaps.append(result)
            else:
                report.unjudged[rule.RULE] = result.reason
    report.waived = waivers.notes
    report.findings += waivers.notes
    # A run that shows too little may just not have reached what a waiver is for.
    if not report.gaps:
        idle = unused_waiver.silencing_nothing(audit, settings, waivers.used, report.unjudged)
        report.findings += (_graded(finding, unused_waiver.RULE, settings) for finding in idle)
    if report.verdict == "pass":
        report.gaps += unmet_request(audit, report.intent)
    report.findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    return report


def _results(rule: Rule, audit: Audit, settings: Settings) -> Results:
    if rule not in settings.plugins:
        yield from rule.check(audit, settings)
        return
    try:
        for result in rule.check(audit, settings):
            if not isinstance(result, Finding | Gap | Unjudged):
                raise TypeError(f"it gave {result!r}, which is no Finding, Gap or Unjudged")
            yield result
    except (Exception, SystemExit) as error:
        yield Gap(
            f"The rule {rule.RULE} broke: {error!r}.", "Mend or uninstall the plugin that has it."
        )


def _graded(finding: Finding, rule: str, settings: Settings) -> Finding:
    return replace(finding, rule=rule, severity=settings.of(rule)["severity"])
