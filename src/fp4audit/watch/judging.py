"""Judges a batch of looks by `check`'s rules, and adds what it shows to the campaign."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fp4audit import checks
from fp4audit.attribution.from_run import audit_look
from fp4audit.audit.model import JUST_RESUMED, SHARED_TABLES, Audit, Gap, Request, Run, add_new
from fp4audit.audit.store import TABLES
from fp4audit.checks import unused_waiver, weights_disagree, weights_not_updated, wrong_result
from fp4audit.loading.merge import join
from fp4audit.policy.settings import Settings
from fp4audit.precision import is_low
from fp4audit.probe.events import DELAYED_SCALING_STEPS, RESUME, Look, Replaced
from fp4audit.verdict.evidence import NO_REQUEST, unmet_request
from fp4audit.verdict.finding import Finding
from fp4audit.verdict.judge import Report, judge
from fp4audit.verdict.numbers import Diagnosis
from fp4audit.watch import first_scales, slow_harm
from fp4audit.watch.campaign import Campaign
from fp4audit.watch.episodes import follow
from fp4audit.watch.gauges import gauges
from fp4audit.watch.inbox import Batch
from fp4audit.watch.requests import keep_earlier_request, put_off_unused_recipe
from fp4audit.watch.series import Episode, Point, Stretch
from fp4audit.wording import fold, some

# A look has no times, and a waiver may be meant for another look.
RULES = [r for r in checks.RULES if not getattr(r, "TIMED", False) and r is not unused_waiver]
_SHOWN_RANKS = 8
_ONE_LOOK = Gap("This is only one look of a campaign.", "Give its folder to `fp4audit report`.")


@dataclass
class News:
    """What a batch has changed."""

    episodes: list[Episode] = field(default_factory=list)  # that began or ended
    gaps: list[Gap] = field(default_factory=list)  # where the look before had none
    stretch: Stretch | None = None
    point: Point | None = None


class Judge:
    def __init__(self, campaign: Campaign, latest: Audit | None, settings: Settings) -> None:
        self.campaign = campaign
        self.latest = latest  # a few ranks of the latest look, as evidence
        self._settings = settings
        # An older folder kept no layer's past but its latest look.
        if latest and not campaign.spells and (step := last_step(latest)) <= campaign.now.step:
            first_scales.starting_layers(campaign.spells, latest, range(step, step + 1))

    def take(self, batch: Batch) -> News:
        campaign, news = self.campaign, News()
        if batch.time_us <= campaign.batch_us:
            return news
        campaign.batch_us = batch.time_us
        looks: list[Look] = []
        replaced: set[str] = set()
        if (audit := join(self._read(batch, looks, replaced))) is None:
            return news
        step, is_whole = campaign.now.step, all(look.is_whole for look in looks)
        steps = range(step - max(look.steps for look in looks) + 1, step + 1)
        campaign.mark(steps[0], reasons := {x for look in looks for x in look.reasons})
        if RESUME in reasons or looks[0].count <= DELAYED_SCALING_STEPS:
            audit.options.append(JUST_RESUMED)
        is_fresh = step == looks[0].count
        has_resumed = JUST_RESUMED in audit.options and not is_fresh
        starting = first_scales.starting_layers(
            campaign.spells, audit, steps, replaced, has_resumed
        )
        is_excused, warnings = self._excuse_first_scales(audit, starting, step)
        is_whole &= not is_excused
        # As in `check`, the first steps of a job that starts afresh are warm-up.
        if step <= DELAYED_SCALING_STEPS and is_fresh:
            return self._judge_warm_up(audit, step) if is_whole else news
        self._date_changes(audit, step)
        if self._has_all_ranks(audit):
            audit.gaps += _unseen_layers(audit)
        report = self._judge(audit)
        report.findings += (each for warning in warnings for each in report.waivers.apply(warning))
        if is_whole:
            campaign.add_point(point := Point(step, campaign.now.time, gauges(audit)))
            report.add((rule.RULE, rule.check(campaign.points, report)) for rule in slow_harm.RULES)
            is_new = self._has_all_ranks(audit) and not campaign.gaps
            news.point, news.gaps = point, report.gaps if is_new else []
        news.episodes = list(self._follow(report, step, is_whole))
        if audit.updates and all(each.changed for each in audit.updates):
            campaign.moved_after = campaign.judged.get(weights_not_updated.RULE, 0)
        if is_whole:
            news.stretch = self._count(report, step)
            if self._has_all_ranks(audit) or news.episodes or not self.latest:
                self._keep_evidence(report)
        return news

    def _excuse_first_scales(
        self, audit: Audit, starting: dict[str, first_scales.Spell], step: int
    ) -> tuple[bool, list[Finding]]:
        """Whether any layer is left to a later look, and a warning if a resume may be to blame."""
        diagnosis = Diagnosis(audit, self._settings)
        held = [x for x in diagnosis.judged if x.module in starting and diagnosis.is_wrong(x)]
        for row in held:
            starting[row.module].wrong_in = starting[row.module].wrong_in or step
        warnings = []
        doubted = [row for row in held if starting[row.module].may_have_lost]
        if doubted and self._settings.of(wrong_result.RULE)["severity"] != "note":
            warnings.append(first_scales.warning_at_resume(diagnosis.where(doubted)))
        if layers := first_scales.to_excuse(audit, set(starting), is_spoilt=bool(held)):
            first_scales.excuse(audit, layers)
            self.campaign.excused = sorted(layers.union(self.campaign.excused))
        return bool(layers), warnings

    def _judge_warm_up(self, audit: Audit, step: int) -> News:
        """Such a look follows loaded weights. Only its results must be right already."""
        report = judge(audit, self._settings, [wrong_result])
        report.findings = [each for each in report.findings if each.rule == wrong_result.RULE]
        return News(list(self._follow(report, step, is_whole=False)))

    def _has_all_ranks(self, audit: Audit) -> bool:
        return len(audit.ranks) >= len(self.campaign.ranks)

    def _read(
        self, batch: Batch, looks: list[Look], replaced: set[str]
    ) -> Iterator[tuple[str, Audit]]:
        """Each rank's audit. Adds its head to `looks`, and its swapped-in layers to `replaced`."""
        meant = self._settings.ranks
        for look, record in batch.read():
            if not looks and not self.campaign.advance(look, meant):
                return
            looks.append(look)
            # A layer that is built anew to load a state should get its history from that.
            if RESUME not in look.reasons:
                replaced.update(each.module for each in record.of(Replaced))
            if look.steps and (meant is None or look.rank in meant):
                yield f"rank {look.rank}", audit_look(look, record, self.campaign.now.step)

    def _date_changes(self, audit: Audit, step: int) -> None:
        """Tells each pass that once ran in another precision since when it has not."""
        earlier = self.latest.gemms if self.latest else []
        passes = {(gemm.module, gemm.pass_) for gemm in earlier}
        since = {(g.module, g.pass_, g.executed): g.since_step for g in reversed(earlier)}
        for gemm in audit.gemms:
            gemm.window = self.campaign.looks + 1
            if (gemm.module, gemm.pass_) in passes and not gemm.forward_only:
                gemm.since_step = since.get((gemm.module, gemm.pass_, gemm.executed), step)

    def _judge(self, audit: Audit) -> Report:
        campaign = self.campaign
        unused = put_off_unused_recipe(audit, self._settings)
        keep_earlier_request(audit, self._settings, campaign.requested)
        # A rank that does not look shows as unwatched steps.
        ranks = frozenset(rank.rank for rank in audit.ranks)
        report = judge(audit, replace(self._settings, ranks=ranks), RULES)
        report.gaps = [unused if unused and gap == NO_REQUEST else gap for gap in report.gaps]
        if not self._has_all_ranks(audit):  # a pipeline's last stage may hold only the head
            unmet = list(unmet_request(report))
            report.gaps = [gap for gap in report.gaps if gap not in unmet]
        # What only some ranks ask for need not hold for the others.
        if self._has_all_ranks(audit) or not campaign.requested:
            precision, asked_by, _ = report.intent.default
            request = Request(precision or "", "recipe", asked_by or "")
            campaign.requested = request if is_low(precision) else None
        return report

    def _follow(self, report: Report, step: int, is_whole: bool) -> Iterator[Episode]:
        campaign, present = self.campaign, {rank.rank for rank in report.audit.ranks}

        ran = {(gemm.module, gemm.pass_) for gemm in report.audit.gemms}

        def held_step(finding: Finding) -> int | None:
            held = set(campaign.excused if finding.rule == wrong_result.RULE else ())
            return first_scales.first_wrong(campaign.spells, held & set(finding.where.modules))

        def absent_step(finding: Finding) -> int | None:
            steps = (campaign.looked.get(rank, 0) for rank in finding.where.ranks)
            judged = campaign.judged.get(finding.rule, 0)
            # Weights that had moved by that look may have stopped right after the one before.
            judged = campaign.moved_after if finding.rule == weights_not_updated.RULE else judged
            return min([judged, *steps]) or None

        def could_see(finding: Finding) -> bool:
            ranks = set(finding.where.ranks).intersection(campaign.ranks) or campaign.ranks
            is_judged = is_whole and not report.gaps and finding.rule not in report.unjudged
            where = finding.where
            # That rule leaves such layers to the other, though their fault has not gone.
            if finding.rule == weights_disagree.RULE and _are_stuck(where.modules, campaign):
                return False
            # Some layers train only in some steps.
            passes = set(where.passes or ["wgrad"]) - {"recompute", "unknown"}
            has_run = not where.modules or any((m, p) in ran for m in where.modules for p in passes)
            return is_judged and has_run and present.issuperset(ranks)

        findings = [each for each in report.findings if each.severity != "note"]
        campaign.episodes = first_scales.without_confirmed(campaign.episodes, findings)
        return follow(campaign.episodes, findings, step, held_step, absent_step, could_see)

    def _count(self, report: Report, step: int) -> Stretch | None:
        campaign, ranks = self.campaign, [rank.rank for rank in report.audit.ranks]
        rules = (rule.RULE for rule in (*report.rules, *slow_harm.RULES))
        campaign.judged |= {rule: step for rule in rules if rule not in report.unjudged}
        campaign.looked |= dict.fromkeys(ranks, step)
        campaign.looks += 1
        ran = {gemm.module for gemm in report.audit.gemms}
        first_scales.end_grace(campaign.spells, report.audit, step)
        campaign.excused = [module for module in campaign.excused if module not in ran]
        doubts = report.gaps
        # Some ranks' look neither raises nor settles a doubt of all. It only vouches, or does not.
        if self._has_all_ranks(report.audit):
            campaign.gaps, campaign.has_seen_all_ranks = report.gaps, True
            # A job may turn low precision on late. Until then it cannot pass, but it is watched.
            doubts = [gap for gap in doubts if gap.topic != NO_REQUEST.topic]
            # A wrong result that was held back waits until its layer runs again.
            spells = campaign.spells
            campaign.excused = [
                x for x in campaign.excused if first_scales.first_wrong(spells, {x})
            ]
        if doubts:
            campaign.doubt = campaign.doubt or doubts[0].message
            return None
        return campaign.vouch(ranks)

    def _keep_evidence(self, report: Report) -> None:
        """Keeps the ranks that findings name first, and the first ranks."""
        audit, campaign = report.audit, self.campaign
        named = [each.where.ranks[0] for each in report.findings if each.where.ranks]
        ranks = [*dict.fromkeys([*named, *(rank.rank for rank in audit.ranks)])][:_SHOWN_RANKS]
        kept = Audit(audit.run, gaps=[_ONE_LOOK])
        add_new(kept, audit)
        for table in TABLES.keys() - SHARED_TABLES:
            setattr(kept, table, [row for row in getattr(audit, table) if row.rank in ranks])
        ran = {(gemm.module, gemm.pass_, gemm.executed) for gemm in kept.gemms}
        passes = {way[:2] for way in ran}
        earlier = {(g.module, g.pass_, g.executed): (g, at) for g, at in campaign.earlier_gemms}
        for gemm in self.latest.gemms if self.latest else []:
            if (gemm.module, gemm.pass_) in passes and not gemm.forward_only:
                earlier[gemm.module, gemm.pass_, gemm.executed] = gemm, last_step(self.latest)
        campaign.earlier_gemms = [row for way, row in earlier.items() if way not in ran]
        self.latest = kept


def _are_stuck(modules: tuple[str, ...], campaign: Campaign) -> bool:
    standing = (each.finding for each in campaign.episodes if each.cleared_step is None)
    stuck = (each.where.modules for each in standing if each.rule == weights_not_updated.RULE)
    return any(set(modules).intersection(each) for each in stuck)


def _unseen_layers(audit: Audit) -> list[Gap]:
    """A rank may get the gradient of a layer that only another has run."""
    ran = {gemm.module for gemm in audit.gemms} if audit.unused_weights else set()
    if unseen := fold(each.module for each in audit.unused_weights if each.module not in ran):
        message = f"No GEMM of {some(unseen)} was seen, though there are gradients."
        return [Gap(message, "Run `fp4audit check`, whose trace shows every kernel.")]
    return []


def last_step(audit: Audit | None) -> int:
    return max((step.step for step in audit.steps), default=0) if audit else 0


def no_audit() -> Audit:
    return Audit(Run("probe"))
