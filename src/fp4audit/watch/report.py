"""The verdict on a campaign so far. Making it changes nothing in the folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from fp4audit.audit.model import Gap
from fp4audit.policy.settings import SEVERITIES, Settings
from fp4audit.probe.events import DELAYED_SCALING_STEPS
from fp4audit.probe.plan import Plan
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report, Rule, judge
from fp4audit.verdict.waivers import Waivers
from fp4audit.watch import slow_harm
from fp4audit.watch.campaign import Campaign
from fp4audit.watch.folder import WatchFolder
from fp4audit.watch.inbox import batches
from fp4audit.watch.judging import RULES, Judge, no_audit
from fp4audit.watch.lead import has_watcher
from fp4audit.watch.series import Episode, Stretch
from fp4audit.watch.views.words import all_unwatched, dated
from fp4audit.wording import count, fold, some, spans

# Of the ranks' looks that wait for a living watcher, so many are judged here as well.
_MOST_WAITING_FILES = 64
_CHECK_STEPS = Plan("", "").total_steps


class CampaignReport(Report):
    """The tables of the latest look, with the findings and missing evidence of all."""

    def __init__(
        self, judging: Judge, settings: Settings, launched: float, waiting: int, late: int
    ) -> None:
        self.campaign = campaign = judging.campaign
        self.waiting = waiting  # looks that are left to the watcher
        self.late = late  # and that had none, so that nobody was told of them in time
        last_look = max(campaign.looked.values(), default=0)
        audit = judging.latest or no_audit()
        settings = replace(settings, ranks=frozenset(rank.rank for rank in audit.ranks) or None)
        super().__init__(audit, settings, RULES)
        # Formats list these, and run none.
        self.rules = (*self.rules, *cast(Sequence[Rule], slow_harm.RULES))
        self.episodes: list[tuple[Finding, Episode]] = []
        latest = judge(audit, settings, RULES)
        # Weights are compared over several steps, and so not in a look that soon follows another.
        recent = {rule for rule, at in campaign.judged.items() if last_look - at < _CHECK_STEPS}
        self.unjudged = {rule: why for rule, why in latest.unjudged.items() if rule not in recent}
        self.waivers = Waivers(settings.waivers, has_layers=True)
        for episode in campaign.episodes:
            self.episodes += ((each, episode) for each in self.waivers.apply(dated(episode)))
        self.episodes.sort(
            key=lambda x: (-SEVERITIES.index(x[0].severity), bool(x[1].cleared_step))
        )
        known = {(each.rule, each.where.modules) for each in self.waivers.notes}
        self.waived = self.waivers.notes + [
            each for each in latest.waived if (each.rule, each.where.modules) not in known
        ]
        notes = [f for f in latest.findings if f.severity == "note" and f not in latest.waived]
        self.findings = [*(finding for finding, _ in self.episodes), *notes, *self.waived]
        self.stretches = _stretches(campaign)
        self.gaps = [*_unseen(campaign, launched), *campaign.gaps, *all_unwatched(self.stretches)]
        self.numbers_gaps = [gap for gap in self.numbers_gaps if gap in self.gaps]

    @property
    def judged_until(self) -> int:
        """A pass says nothing of the steps that have followed some rank's latest look."""
        campaign = self.campaign
        if self.verdict == "pass":
            return min((each.step for each in campaign.vouched.values()), default=0)
        return max(campaign.looked.values(), default=0) if self.waiting else campaign.now.step


def campaign_report(path: Path, local: Settings) -> CampaignReport:
    """Looks are judged by the settings of `watch`. `local` adds waivers, and may be stricter."""
    folder = WatchFolder(path)
    manifest = folder.manifest()
    settings = manifest.settings()
    # In this order, so that whatever the watcher takes meanwhile is in the campaign.
    pulse, found = folder.pulse(), batches(folder.inbox)
    judging = Judge(folder.campaign(), folder.latest(), settings)
    found = [batch for batch in found if batch.time_us > judging.campaign.batch_us]
    is_watched, judged = has_watcher(path), judging.campaign.looks
    is_left = is_watched and sum(len(each.files) for each in found) > _MOST_WAITING_FILES
    for batch in [] if is_left else found:
        if not any(file.exists() for file in batch.files.values()):
            judging = Judge(folder.campaign(), folder.latest(), settings)
        judging.take(batch)
    if pulse and pulse.time > judging.campaign.now.time:
        judging.campaign.advance(pulse, settings.ranks)
    judging.latest = judging.latest or no_audit()
    judging.latest.run.command = manifest.command
    fail_on = min(settings.fail_on, local.fail_on, key=SEVERITIES.index)
    waivers = [*settings.waivers, *local.waivers]
    settings = replace(settings, waivers=waivers, fail_on=fail_on)
    late = 0 if is_watched else judging.campaign.looks - judged
    return CampaignReport(judging, settings, manifest.launched, len(found) if is_left else 0, late)


def _stretches(campaign: Campaign) -> list[Stretch]:
    return [*campaign.stretches, *filter(None, [campaign.open_stretch(campaign.now)])]


def _unseen(campaign: Campaign, launched: float) -> list[Gap]:
    if campaign.head is None or campaign.head.time < launched:
        advice = (
            "If the job does train, see that its launcher adds to PYTHONPATH rather than "
            "reset it, or name the end of a step with --step-on MODULE:FUNCTION."
        )
        return [Gap("No training step has been seen since the latest launch.", advice)]
    if not campaign.looks:
        steps = count(campaign.head.count, "step")
        return [Gap(f"No look has been judged in {steps}.", "The first comes by step 12.")]
    if not campaign.has_seen_all_ranks:
        advice = "Run `watch` on every node with one shared folder, or give it --ranks."
        absent = spans(campaign.unseen_ranks, 8)
        return [Gap(campaign.doubt or f"No look has come from rank {absent}.", advice)]
    if layers := fold(campaign.excused):
        message = f"The numbers of {some(layers)} are unjudged, as their first scales may not fit."
        return [Gap(message, f"Let the job take {DELAYED_SCALING_STEPS} more steps.")]
    return []
