"""The words that every format uses for a run, a finding and a verdict."""

from collections.abc import Iterable

from fp4audit.audit.model import Audit, Gap
from fp4audit.checks import precision_fallback
from fp4audit.render.commands import short_command
from fp4audit.render.document import ESSENTIAL, MINOR, MISSING, Fact, Notice
from fp4audit.render.escaping import printable
from fp4audit.render.manual import description
from fp4audit.verdict.coverage import percent
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report
from fp4audit.wording import count, fold, some, spans

# Formats that know only rules file the gaps under this one.
MISSING_EVIDENCE = "missing-evidence"
_MISSING_EVIDENCE_PAGE = """The run shows too little for a pass.

The job crashed or hung, no kernels were traced, a rank is missing, a GEMM's precision is unknown,
the numbers of too little of the quantized work were judged, or no low precision was either
requested or seen. This cannot be waived."""


def run_facts(audit: Audit) -> list[str]:
    """Names the command, then where and for how long it ran."""
    steps = max((rank.steps for rank in audit.ranks), default=0)
    parts = (
        short_command(audit.run.command),
        audit.run.gpu,
        count(len(audit.ranks), "rank") if len(audit.ranks) > 1 else None,
        count(steps, "measured step") if steps else None,
    )
    return [part for part in parts if part]


def constructed_notice(how: str | None) -> str | None:
    return f"CONSTRUCTED: {how}" if how else None


def rehearsed(audit: Audit) -> str | None:
    """Names the rehearsed ranks, as in "ranks 0, 448 of 512"; None for a real run."""
    # They run in turn, so if none got as far as a GEMM, only the first was started.
    meant = sorted(rank.number for rank in audit.rehearsal if rank.meant)
    ranks = [rank.rank for rank in audit.ranks] or meant[:1]
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {spans(ranks, 8)} of {audit.run.world_size}" if audit.rehearsal else None


def tally(findings: Iterable[Finding], has_gaps: bool) -> list[str]:
    severities = [finding.severity for finding in findings]
    counts = [count(severities.count(s), s) for s in ("error", "warning") if s in severities]
    return [*counts, "evidence is missing"] if has_gaps else counts


def reason(report: Report) -> str:
    """One line on why the verdict is what it is."""
    parts = tally(report.findings, bool(report.gaps))
    if report.waived:
        parts.append(f"{count(len(report.waived), 'finding')} waived")
    if cast := rehearsed(report.audit):
        parts.append(f"in a rehearsal of {cast}")
    elif report.settings.ranks and report.missing_ranks and not report.precision_gaps:
        recorded = spans((rank.rank for rank in report.audit.ranks), 4)
        noun = "rank" if len(report.audit.ranks) == 1 else "ranks"
        parts.append(f"judged on {noun} {recorded} of {report.audit.run.world_size} only")
    if report.verdict == "pass":
        requested = (report.intent.default.precision or "").upper() or "low precision"
        # The settings can grade a fallback so low that it passes.
        has_fallback = any(
            finding.rule == precision_fallback.RULE and finding not in report.waived
            for finding in report.findings
        )
        parts.insert(
            0, "the settings allow a fallback" if has_fallback else f"{requested} ran as requested"
        )
    if report.coverage.share is not None:
        parts.append(f"numbers judged for {percent(report.coverage.share)} of the quantized work")
    elif report.coverage.precision_only and report.audit.gemms:
        parts.append("covers precision only")
    return ", ".join(parts)


def notices(findings: Iterable[Finding], gaps: Iterable[Gap], has_ranks: bool) -> list[Notice]:
    """Describes errors and warnings, then missing evidence, then notes."""
    every = [_notice(finding, has_ranks) for finding in findings]
    for gap in gaps:
        every.append(Notice(MISSING, gap.message, facts=[Fact("next", gap.fix)] if gap.fix else []))
    return sorted(every, key=lambda notice: notice.severity == "note")


def _notice(finding: Finding, has_ranks: bool) -> Notice:
    where, message, layers = finding.where, finding.message, fold(finding.where.modules)
    place = [
        Fact("layers", some(layers, 4), ESSENTIAL, is_code=True, in_full=some(layers, 40)),
        Fact("passes", ", ".join(name.title() for name in where.passes if name != "unknown")),
    ]
    if has_ranks:
        place.append(Fact("ranks", spans(where.ranks, 12), in_full=spans(where.ranks, 120)))
    if finding.severity == "note":  # it takes one line
        message, place = f"{message} in {some(layers, 4)}" if layers else message, []
    fix, *settings = (finding.fix or "").split("\n")
    facts = [
        *place,
        Fact("cause", finding.cause, ESSENTIAL),
        *(Fact("evidence", line, is_code=True) for line in finding.evidence),
        Fact("cost", finding.cost),
        Fact("fix", fix, ESSENTIAL),
        *(Fact("fix", line, MINOR, is_code=True, is_one_line=True) for line in settings),
    ]
    return Notice(finding.severity, message, finding.rule, [fact for fact in facts if fact.text])


def paragraph(finding: Finding, audit: Audit) -> str:
    """Words a finding as plain lines that can be shown away from the rest of the report."""
    notice = _notice(finding, len(audit.ranks) > 1)
    lines = [
        notice.message,
        *(f"{fact.label}: {fact.text}" for fact in notice.facts),
        f"seen in a rehearsal of {rehearsed(audit)}" if audit.rehearsal else None,
        constructed_notice(audit.run.constructed),
    ]
    return "\n".join(printable(line) for line in lines if line)


def findings_and_gaps(report: Report) -> list[Finding]:
    """Lists missing evidence as errors, for formats that have no third outcome."""
    gaps = (Finding(MISSING_EVIDENCE, g.message, fix=g.fix, severity="error") for g in report.gaps)
    return [*report.findings, *gaps]


def manual_pages(report: Report) -> dict[str, str]:
    """The page of every rule that had a say in this report."""
    pages = {rule.RULE: description(rule) for rule in report.rules}
    return pages | {MISSING_EVIDENCE: _MISSING_EVIDENCE_PAGE}
