"""What a rule is given: an audit, the settings, and all that several rules derive from them."""

from functools import cached_property

from fp4audit.audit import store
from fp4audit.audit.model import Audit, Rank
from fp4audit.figures import costs, ranks
from fp4audit.figures.pace import Pace, paces
from fp4audit.figures.whole_step import WholeStep, whole_step
from fp4audit.policy.blocks import missing_ranks
from fp4audit.policy.intent import Intent
from fp4audit.policy.settings import Settings
from fp4audit.verdict.coverage import Coverage
from fp4audit.verdict.finding import TOO_OLD, Unjudged
from fp4audit.verdict.numbers import Diagnosis
from fp4audit.verdict.stack import Stack
from fp4audit.verdict.waivers import WaiverAdvice


class Case:
    def __init__(self, audit: Audit, settings: Settings) -> None:
        self.audit = audit
        self.settings = settings
        self.intent = Intent(audit, settings)
        # Of the whole job; the verdict needs only those that were meant to be recorded.
        self.missing_ranks = missing_ranks(audit)
        self.by_rank = self.intent.by_rank
        self.stack = Stack(audit)
        self.waiver_advice = WaiverAdvice(audit)

    @cached_property
    def by_layer(self) -> list[costs.LayerGemms]:
        return list(costs.by_layer(self.audit.gemms))

    @cached_property
    def timed_steps(self) -> dict[int, int]:
        return ranks.timed_steps(self.audit, self.by_rank)

    @cached_property
    def busiest_rank(self) -> Rank:
        return ranks.busiest_rank(self.audit, self.timed_steps)

    @cached_property
    def paces(self) -> dict[int, Pace]:
        return paces(self.audit, self.settings.host_bound_at)

    @cached_property
    def whole_step(self) -> WholeStep | Unjudged:
        """The busiest rank's gain over BF16, from its traced steps if it has no others."""
        if lack := self.lacks("timing"):
            return lack
        audit, rank = self.audit, self.busiest_rank
        traced_us = ranks.step_times(audit, "measured").get(rank.rank, 0.0)
        pace = self.paces.get(rank.rank) or Pace(
            traced_us, rank.step_busy_us, self.settings.host_bound_at, rank.late_launch_share
        )
        if not (pace.step_us and any(k.total_us for k in audit.kernels if k.rank == rank.rank)):
            return Unjudged("needs the times of whole steps")
        estimate = whole_step(audit, rank, pace, self.intent.is_head)
        return estimate or Unjudged("the traced kernels do not fit into the untraced steps")

    @cached_property
    def precision_shares(self) -> dict[str, float]:
        return costs.precision_shares(self.by_rank)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.audit, self.settings)

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.audit, self.stack)

    def lacks(self, need: str) -> Unjudged | None:
        """Says if it lacks "probe", "timing", "peers", "gradients", "table" or "table.column"."""
        if need in ("peers", "gradients"):
            reason = "needs real peers and gradients, which a rehearsal lacks"
            return Unjudged(reason) if self.audit.rehearsal else None
        if need in ("probe", "timing") and not self.audit.run.is_probed:
            return Unjudged("needs the layers that `check` records")
        if need == "timing" and not self.timed_steps:
            steps = ranks.FEWEST_TIMED_STEPS
            return Unjudged(f"needs {steps} steadily timed steps on an unshared GPU")
        if need not in ("probe", "timing") and store.lacks(self.audit, need):
            return TOO_OLD
        return None
