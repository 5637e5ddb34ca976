"""How much of a job's quantized GEMM work had its numbers judged, and what stood in the way."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fp4audit.audit import store
from fp4audit.audit.model import NUMBERS_ASKED, OPERANDS, Audit, Gap, Gemm
from fp4audit.figures.costs import work_shares
from fp4audit.precision import is_low
from fp4audit.probe.plan import Plan
from fp4audit.verdict.finding import TOO_OLD, Unjudged
from fp4audit.verdict.stack import Stack
from fp4audit.wording import fold, some, some_share, spans

LEAST_SHARE = 0.95
_MOST_OBSTACLES = 3
_SHORT = "short"


@dataclass
class Obstacle:
    """One reason why numbers were not judged."""

    reason: str  # a table [unjudged-REASON] of rules/numerics.toml
    text: str
    fix: str
    share: float = 0.0  # of the job's quantized work
    gemms: list[Gemm] = field(default_factory=list)


class Coverage:
    """Weighs the judged numbers. It rests on the audit alone, so no waiver can change it."""

    def __init__(self, audit: Audit, stack: Stack) -> None:
        self._audit, self._stack = audit, stack
        self._fewer_steps = _fewer_steps(audit)
        self.precision_only = not _asks_for_numbers(audit)
        self.share: float | None = None  # None without quantized work, or if `precision_only`
        self.obstacles: list[Obstacle] = []  # the largest first
        self._blind_ranks: set[int] = set()  # with quantized work, none of it judged
        if not self.precision_only and (gemms := _quantized(audit)):
            self._weigh(gemms)

    def gaps(self) -> Iterator[Gap]:
        """Says if too little was judged, in all or of one rank, which the share would hide."""
        if self.share is None:
            return
        obstacles = self.obstacles
        if self._audit.gaps and all(each.reason == _SHORT for each in obstacles):
            return  # the audit's own gap tells why the job ended
        if self.share < LEAST_SHARE:
            lack = f"Numbers were judged for {percent(self.share)} of the quantized GEMM work"
            lack += f", and a pass needs {LEAST_SHARE:.0%}"
        elif blind := self._blind_ranks:
            lack = f"No numbers of rank {spans(blind, 8)} were judged"
            obstacles = [each for each in obstacles if any(g.rank in blind for g in each.gemms)]
        else:
            return
        obstacles = obstacles[:_MOST_OBSTACLES]
        causes = "; ".join(map(self.describe, obstacles))
        fixes = "; ".join(dict.fromkeys(each.fix for each in obstacles))
        yield Gap(
            f"{lack}. Unjudged are those {causes}.",
            f"{_capital(fixes)}. For a verdict on precision only, check with `--no-numerics`.",
        )

    def unjudged(self) -> Iterator[Unjudged]:
        """Says why a rule on numbers has no figures at all to go by."""
        if self.precision_only and store.lacks(self._audit, "numerics"):
            yield TOO_OLD
        elif self.precision_only and any(is_low(gemm.dispatched) for gemm in self._audit.gemms):
            yield Unjudged("needs a `check` without --no-numerics")
        elif self.share == 0:
            yield Unjudged(f"{self.obstacles[0].text}; {self.obstacles[0].fix}")

    def describe(self, obstacle: Obstacle) -> str:
        """Words an obstacle: "of Wgrad in layers.{0-3}.fc1 on rank 1 (19%): an operand ..."."""
        gemms = obstacle.gemms
        place = some(fold(gemm.module for gemm in gemms if gemm.module), 1) or "GEMMs"
        passes = [name for name in OPERANDS if any(gemm.base_pass == name for gemm in gemms)]
        if 0 < len(passes) < len(OPERANDS):
            place = f"{' and '.join(map(str.title, passes))} in {place}"
        if len(ranks := {gemm.rank for gemm in gemms}) < len(self._audit.ranks):
            place = f"{place} on rank {spans(ranks, 4)}"
        share = some_share(obstacle.share)
        return f"of {place} ({share}): {obstacle.text}"

    def words(self, reason: str) -> tuple[str, str]:
        """What a reason means, and how to get past it."""
        if reason == "no-signal" and math.isnan(_last_loss(self._audit)):
            reason = "nan-loss"
        try:
            words = self._stack.words(f"unjudged-{reason}", "numerics")
        except KeyError:
            return f"the reason is {reason!r}", "upgrade fp4audit to have that explained"
        finite = [each.step for each in self._audit.steps if math.isfinite(each.loss or math.nan)]
        fix = words["fix"].format(fewer_steps=self._fewer_steps, last_finite=max(finite, default=1))
        return words["text"], fix

    def _weigh(self, gemms: list[Gemm]) -> None:
        """Works out the judged share. A recomputation has its Fprop's operands and row."""
        rows = {(row.rank, row.module, row.pass_): row for row in self._audit.numerics}
        linear = _linear_layers(self._audit)
        judged, judged_ranks = 0.0, set()
        unjudged: dict[str, list[tuple[Gemm, float]]] = defaultdict(list)
        for gemm, share in zip(gemms, work_shares(gemms), strict=True):
            row = rows.get((gemm.rank, gemm.module or "", gemm.base_pass))
            if row and (row.error is not None or row.unjudged):
                seen = (row.seen_share or 0.0) if row.unjudged else 1.0
                if seen:
                    judged += share * seen
                    judged_ranks.add(gemm.rank)
                if row.unjudged:
                    unjudged[row.unjudged].append((gemm, share * (1 - seen)))
            else:
                reason = "unrecorded" if _gets_a_row(gemm, linear) else "no-layer"
                unjudged[reason].append((gemm, share))
        self.share = round(judged, 6)
        self._blind_ranks = {gemm.rank for gemm in gemms} - judged_ranks
        for reason, pairs in unjudged.items():
            own, shares = zip(*pairs, strict=True)
            self.obstacles.append(Obstacle(reason, *self.words(reason), sum(shares), list(own)))
        self.obstacles.sort(key=lambda obstacle: -obstacle.share)


def percent(share: float) -> str:
    """Words a share, rounded down so that what falls short of 95% never reads as 95%."""
    return f"{math.floor(round(100 * share, 4))}%"


def _asks_for_numbers(audit: Audit) -> bool:
    """Whether any node's `check` did. It takes evidence to say that none did."""
    if not audit.run.is_probed:
        return False
    if audit.numerics or audit.updates or NUMBERS_ASKED[True] in audit.options:
        return True
    if NUMBERS_ASKED[False] in audit.options or store.lacks(audit, "numerics"):
        return False
    # The first audits of format 3 do not say. Had they asked, each of these GEMMs would have a row.
    linear = _linear_layers(audit)
    return not any(_gets_a_row(gemm, linear) for gemm in _quantized(audit))


def _last_loss(audit: Audit) -> float:
    return next((step.loss for step in reversed(audit.steps) if step.loss is not None), 0.0)


def _quantized(audit: Audit) -> list[Gemm]:
    # A hand-written layer may work out a gradient that nobody takes.
    unused = {(layer.rank, layer.module, "wgrad") for layer in audit.layers if layer.frozen}
    unused |= {(x.rank, x.module, x.pass_) for x in audit.numerics if x.unjudged == "discarded"}
    return [
        gemm
        for gemm in audit.gemms
        if (is_low(gemm.executed) or is_low(gemm.dispatched))
        and (gemm.rank, gemm.module, gemm.pass_) not in unused
    ]


def _linear_layers(audit: Audit) -> set[tuple[int, str | None]]:
    return {(layer.rank, layer.module) for layer in audit.layers if layer.kind == "linear"}


def _gets_a_row(gemm: Gemm, linear: set[tuple[int, str | None]]) -> bool:
    is_linear = (gemm.rank, gemm.module) in linear
    return is_linear and gemm.base_pass in OPERANDS and is_low(gemm.dispatched)


def _fewer_steps(audit: Audit) -> str:
    """The options under which the job's last step would be the inspected one, if there are any."""
    last = {step.rank: step.step for step in audit.steps}
    room = min(last.values(), default=0) - Plan.untraced - 1
    warmup = min(Plan.warmup, room - 1)
    if warmup < 1:
        return f"let it run {Plan.warmup + Plan.steps + Plan.untraced + 1} steps"
    steps = min(Plan.steps, room - warmup)
    return f"let it run longer, or pass `--warmup {warmup} --steps {steps}`"


def _capital(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
