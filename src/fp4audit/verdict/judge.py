"""Runs the rules over an audit and gives the verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from fp4audit.audit.model import EXPECT_OPTION, LOST_SUM, Audit, Gap
from fp4audit.policy.settings import SEVERITIES, Plugin, Settings
from fp4audit.verdict.case import Case
from fp4audit.verdict.evidence import missing_evidence, unmet_request
from fp4audit.verdict.finding import AT_LEAST_WARNING, Finding, Results, Unjudged
from fp4audit.verdict.waivers import Waivers

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


class Rule(Protocol):
    """A module that judges a case.

    It may also have `NEEDS`; `TIMED`, if noise can decide whether it fires; and a `review(report)`
    for when all rules have spoken.
    """

    RULE: str

    def check(self, case: Case) -> Results: ...


class Judgement:
    """What rules said of an audit or of a comparison, under the settings and their waivers."""

    def __init__(self, settings: Settings, has_layers: bool) -> None:
        self.settings = settings
        self.waivers = Waivers(settings.waivers, has_layers)
        self.findings: list[Finding] = []  # the most severe first, and of those the costliest
        self.waived: list[Finding] = []  # the notes in `findings` on waivers
        self.gaps: list[Gap] = []
        self.unjudged: dict[str, str] = {}  # the reason for each rule

    @property
    def verdict(self) -> str:
        if any(each.severity in self.settings.failing_severities for each in self.findings):
            return "fail"
        return "inconclusive" if self.gaps else "pass"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def add(self, spoken: Iterable[tuple[str, Results]]) -> None:
        """Takes each rule's name and results, and grades and waives its findings."""
        for rule, results in spoken:
            for result in results:
                if isinstance(result, Finding):
                    self.findings += self.waivers.apply(_graded(result, rule, self.settings))
                elif isinstance(result, Gap):
                    self.gaps.append(result)
                else:
                    self.unjudged[rule] = result.reason
        self.findings += self.waivers.notes[len(self.waived) :]
        self.waived = list(self.waivers.notes)
        self.findings.sort(key=lambda each: (-SEVERITIES.index(each.severity), -each.lost_us))


class Report(Case, Judgement):
    """A case, and what the rules made of it."""

    def __init__(self, audit: Audit, settings: Settings, rules: Sequence[Rule]) -> None:
        Case.__init__(self, audit, settings)
        Judgement.__init__(self, settings, audit.run.is_probed)
        self.rules: Sequence[Rule | Plugin] = (*rules, *settings.plugins)
        self.numbers_gaps = list(self.coverage.gaps())  # the last of `gaps`

    @property
    def precision_gaps(self) -> list[Gap]:
        """The gaps that leave in doubt what ran, rather than its numbers."""
        return [gap for gap in self.gaps if gap not in self.numbers_gaps and gap.topic != LOST_SUM]


def judge(audit: Audit, settings: Settings, rules: Sequence[Rule]) -> Report:
    """Runs `rules` over an audit, and then the settings' plugins."""
    remembered = next((each.value for each in audit.options if each.name == EXPECT_OPTION), None)
    if remembered and not settings.expect:
        settings = replace(settings, expect=remembered, expected_by="--expect of its check")
    report = Report(audit, settings, rules)
    report.gaps += missing_evidence(report)
    spoken = [(rule.RULE, _results(rule, report)) for rule in rules]
    spoken += [(plugin.RULE, _results_of_plugin(plugin, report)) for plugin in settings.plugins]
    report.add(spoken)
    report.add((rule.RULE, rule.review(report)) for rule in rules if hasattr(rule, "review"))
    if report.verdict == "pass":
        report.gaps += unmet_request(report)
    report.gaps += report.numbers_gaps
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
    """Gives a finding its rule's severity. A limit from the command line keeps its own."""
    severity = settings.of(rule).get("severity", finding.severity)
    is_raised = finding.severity == AT_LEAST_WARNING and severity == "note"
    return replace(finding, rule=rule, severity="warning" if is_raised else severity)
