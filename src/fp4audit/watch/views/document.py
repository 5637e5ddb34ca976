"""Describes the report on a campaign."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone

from fp4audit.render import report_document, summary
from fp4audit.render.commands import short_command
from fp4audit.render.document import ESSENTIAL, Document, Fact, Section
from fp4audit.render.facts import facts
from fp4audit.render.layer_rows import layer_groups, layer_table
from fp4audit.render.marks import Marks
from fp4audit.watch.judging import last_step
from fp4audit.watch.report import CampaignReport
from fp4audit.watch.views.words import lapse
from fp4audit.wording import count


def describe(report: CampaignReport) -> Document:
    campaign, run = report.campaign, report.audit.run
    ranks = len(campaign.ranks)
    subject = [short_command(run.command), run.gpu, count(ranks, "rank") if ranks > 1 else None]
    layers = layer_table(layer_groups(report, Marks(report), lambda _module: ()))
    look = f"The look at step {last_step(report.audit)}"
    return replace(
        report_document.describe(report),
        name="fp4audit watch",
        subject=[part for part in subject if part],
        summary=_reason(report),
        notices=summary.notices(report.findings, report.gaps, has_ranks=ranks > 1),
        sections=[
            Section("So far", facts=list(_course(report)), has_heading=False, is_summary=True),
            lambda: _charts(report),
            Section(look, table=layers.cut(100), facts=list(facts(report))),
        ],
        tiles=[],
    )


def _reason(report: CampaignReport) -> str:
    parts = summary.tally(report.findings, bool(report.gaps))
    if report.verdict == "pass":
        requested = (report.intent.default.precision or "").upper()
        parts.insert(0, f"{requested} ran as requested in {count(report.campaign.looks, 'look')}")
    if report.waived:
        parts.append(f"{count(len(report.waived), 'finding')} waived")
    if report.judged_until:
        parts.append(f"as of step {report.judged_until}")
    return ", ".join(parts)


def _course(report: CampaignReport) -> Iterator[Fact]:
    campaign, now = report.campaign, report.campaign.now
    if not campaign.first:
        return
    steps = f"{campaign.first.step} to {now.step}"
    over = lapse(now.time - campaign.first.time)
    yield Fact("steps", f"{steps}, in {over}", ESSENTIAL)
    waiting = f", and {report.waiting} that the watcher has yet to judge" if report.waiting else ""
    late = f", of which no watcher has judged the last {report.late}" if report.late else ""
    yield Fact("looks", f"{campaign.looks:,}{waiting}{late}")
    kinds = Counter(mark.kind for mark in campaign.marks)
    yield Fact("events", ", ".join(count(number, kind) for kind, number in kinds.items()))
    moment = datetime.fromtimestamp(now.time, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    state = "the job ended" if campaign.has_ended else "nothing has been heard since"
    yield Fact("latest", f"step {now.step} at {moment}; {state}", ESSENTIAL)


def _charts(report: CampaignReport) -> list[Section]:
    from fp4audit.watch.chart import sections  # brings numpy, which text does not need

    campaign = report.campaign
    episodes = [episode for _, episode in report.episodes if not episode.is_undone]
    return sections(campaign.points, campaign.marks, episodes, report.stretches)
