"""Runs the rules over an audit and gives the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from fp4audit.audit.model import Audit, Gap
from fp4audit.policy.settings import SEVERITIES, Plugin, Settings
from fp4audit.verdict.case import Case
from fp4audit.verdict.evidence import missing_evidence, unmet_request
from fp4audit.verdict.finding import AT_LEAST_WARNING, Finding, Results, Unjudged
from fp4audit.verdict.waivers import Waivers

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


class Rule(Protocol):
    """A module. It may also have `NEEDS`, and a `review(report)` for when all rules have spoken."""

    RULE: str

    def check(self, case: Case) -> Results: ...


class Report(Case):
    """A case, and what the rules made of it."""

    def __init__(self, audit: Audit, settings: Settings, rules: Sequence[Rule]) -> None:
        super().__init__(audit, settings)
        self.rules: Sequence[Rule | Plugin] = (*rules, *settings.plugins)
        self.waivers = Waivers(audit, settings)
        self.findings: list[Finding] = []  # the most severe first
        self.waived = self.waivers.notes  # the notes in `findings` on waivers
        self.gaps: list[Gap] = []
        self.unjudged: dict[str, str] = {}  # the reason for each rule
        self.numbers_gaps = list(self.coverage.gaps())  # the last of `gaps`

    @property
    def precision_gaps(self) -> list[Gap]:
        """The gaps that leave in doubt what ran, rather than its numbers."""
        return [gap for gap in self.gaps if gap not in self.numbers_gaps]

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


def judge(audit: Audit, settings: Settings, rules: Sequence[Rule]) -> Report:
    """The settings' plugins run after `rules`."""
    report = Report(audit, settings, rules)
    report.gaps += missing_evidence(report)
    spoken = [(rule.RULE, _results(rule, report)) for rule in rules]
    spoken += [(plugin.RULE, _results_of_plugin(plugin, report)) for plugin in settings.plugins]
    for name, results in spoken:
        for result in results:
            if isinstance(result, Finding):
                report.findings += report.waivers.apply(_graded(result, name, settings))
            elif isinstance(result, Gap):
                report.gaps.append(result)
            else:
                report.unjudged[name] = result.reason
    report.findings += report.waived
    for rule in rules:
        if review := getattr(rule, "review", None):
            report.findings += [_graded(finding, rule.RULE, settings) for finding in review(report)]
    if report.verdict == "pass":
        report.gaps += unmet_request(report)
    report.gaps += report.numbers_gaps
    report.findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    return report


def _results(rule: Rule, case: Case) -> Results:
    if unjudged := next(filter(None, map(case.lacks, getattr(rule, "NEEDS", ()))), None):
        yield unjudged
    else:
        yield from rule.check(case)


def _results_of_plugin(plugin: Plugin, case: Case) -> Results:
    try:
        for result in plugin.check(case.audit, case.settings):
            if not isinstance(result, Finding | Gap | Unjudged):
                raise TypeError(f"it gave {result!r}, which is no Finding, Gap or Unjudged")
            yield result
    except (Exception, SystemExit) as error:
        yield Gap(
            f"The rule {plugin.RULE} broke: {error!r}.", "Mend or uninstall the plugin that has it."
        )


def _graded(finding: Finding, rule: str, settings: Settings) -> Finding:
    severity = settings.of(rule)["severity"]
    is_raised = finding.severity == AT_LEAST_WARNING and severity == "note"
    return replace(finding, rule=rule, severity="warning" if is_raised else severity)
