"""Which GEMMs gave wrong numbers, and why. `rules/numerics.toml` has the words."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from fp4audit.audit.model import JUST_RESUMED, Audit, Gemm, Numbers, Operand
from fp4audit.policy.settings import Settings
from fp4audit.verdict.finding import Where
from fp4audit.wording import some_share

RULE = "wrong-result"
# Delayed scaling's scales are a step old, so healthy ones fit only about.
_FITTING_HEADROOM = (0.5, 16.0)
# How closely an emulation must match a result to explain it.
_EXPLAINED = 0.25
# Of one cast of Gaussian values.
_CAST_ERRORS = {"e4m3": 0.027, "e5m2": 0.053, "e2m1": 0.1}


class Cause(NamedTuple):
    topic: str
    harm: str = ""


class Diagnosis:
    def __init__(self, audit: Audit, settings: Settings) -> None:
        self.judged = [row for row in audit.numerics if row.error is not None]
        self.margin = next(
            (r.options["margin"] for r in audit.recipes if r.options.get("margin")), 0
        )
        histories = (recipe.options.get("amax_history_len") for recipe in audit.recipes)
        self.history = min(filter(None, histories), default=0)
        self._audit, self._limits = audit, settings.of(RULE)
        self._stale = {
            (row.rank, row.module)
            for row in self.judged
            # A copy that is up to date may be far off too, through its scale.
            if (row.staleness or 0) > self._limits["max_staleness"] and row.outdated != 0
        }

    def is_wrong(self, row: Numbers) -> bool:
        return self._is_off(row) or self._is_miscompiled(row)

    def _is_miscompiled(self, row: Numbers) -> bool:
        excess = (row.compiled_error or 0) - self._limits["slack"]
        return bool(excess > 0 and excess > self._limits["max_compiled_ratio"] * self.rounding(row))

    def rounding(self, row: Numbers) -> float:
        """How far rounding may move a compiled result.

        Where a few values make up most of it, those that were measured may be low by chance.
        """
        operands = (gemm := self.gemm(row)) and gemm.operands
        of_types = (_CAST_ERRORS.get(each, 0.0) for each in (operands or "").split(" x "))
        return max(row.compiled_noise or 0, row.recipe_error or 0, math.hypot(*of_types))

    def _is_off(self, row: Numbers) -> bool:
        if self._reads_stale_weight(row):
            return True
        excess = (row.error or 0) - self._limits["slack"] - (row.drift or 0)
        if excess <= self._limits["max_ratio"] * (row.recipe_error or 0):
            return False
        return bool(_misfit(row) or excess > self._limits["max_ratio"] * (row.scaled_error or 0))

    def cause(self, row: Numbers) -> Cause:
        error, gain, operand = row.error or 0.0, row.gain or 0.0, _misfit(row)
        if not self._is_off(row):
            return Cause("miscompiled")
        if self._reads_stale_weight(row):
            return Cause("stale-weights")
        if row.lone_hadamard:
            return Cause("lone-hadamard")
        if operand and abs(error - (row.scaled_error or 0)) < _EXPLAINED * error:
            harm = "clipped" if (operand.headroom or 0) < 1 else "flushed or rounded coarsely"
            is_margin = self.margin and (self.margin < 0) == (harm == "clipped")
            if is_margin and operand.scale != 1:
                return Cause("margin", harm)
            if JUST_RESUMED in self._audit.options:
                return Cause("lost-history", harm)
            if operand.scale == 1:
                way = "backward" if operand.name == "gradient" else "forward"
                return Cause(f"{way}-scales-stuck", harm)
            return Cause(
                "short-history" if self._forgets_within_a_step(row) else "scales-lag", harm
            )
        if row.pass_ == "dgrad" and (row.rank, row.module) in self._stored_low_and_right:
            return Cause("stale-transpose")
        rest = math.sqrt(max(error**2 - (1 - gain) ** 2, 0))
        if rest < abs(gain) * self._limits["max_ratio"] * (row.recipe_error or 0):
            return Cause("scaled-result")
        if (gemm := self.gemm(row)) is None:
            return Cause("attention")
        return Cause("kernel" if gemm.backend == "te" else "own-layer")

    def gemm(self, row: Numbers) -> Gemm | None:
        return self._gemms.get((row.rank, row.module, row.pass_))

    def where(self, rows: Iterable[Numbers]) -> Where:
        gemms = (self.gemm(row) or Gemm(row.rank, row.module, row.pass_, "", 1) for row in rows)
        where = Where.of(gemms)
        passes = dict.fromkeys(name.replace("recompute", "fprop") for name in where.passes)
        return Where(where.modules, tuple(passes), where.ranks, where.source)

    @cached_property
    def _gemms(self) -> dict[tuple[int, str | None, str], Gemm]:
        return {(gemm.rank, gemm.module, gemm.base_pass): gemm for gemm in self._audit.gemms}

    @cached_property
    def _stored_low_and_right(self) -> set[tuple[int, str]]:
        """The layers with quantized weights whose other passes are right."""
        stored = {(x.rank, x.module) for x in self._audit.layers if x.quantized_weight}
        others = (row for row in self.judged if row.pass_ != "dgrad")
        return stored - {(row.rank, row.module) for row in others if self.is_wrong(row)}

    def _forgets_within_a_step(self, row: Numbers) -> bool:
        gemm, steps = self.gemm(row), max(rank.steps for rank in self._audit.ranks)
        return bool(gemm and 0 < self.history * steps <= gemm.calls)

    def _reads_stale_weight(self, row: Numbers) -> bool:
        return row.pass_ != "wgrad" and (row.rank, row.module) in self._stale


def describe(row: Numbers) -> str:
    if row.error == math.inf:
        return f"{row.module}, {row.pass_.title()}: not finite, though its operands are"
    figures = f"error {row.error:.3f} where the recipe gives {row.recipe_error or 0:.3f}"
    return f"{row.module}, {row.pass_.title()}: {figures}, gain {row.gain or 0:.2f}"


def describe_compiled(row: Numbers, rounding: float) -> str:
    distance = f"{row.compiled_error:.3f} from the uncompiled result"
    return f"{row.module}, {row.pass_.title()}: {distance}, where rounding gives {rounding:.3f}"


def describe_scale(row: Numbers) -> str | None:
    if (operand := _misfit(row)) is None:
        return None
    clipped, flushed = (some_share(x) if x else "0%" for x in (operand.clipped, operand.flushed))
    shares = f"{clipped} clipped, {flushed} flushed to zero"
    return f"its {operand.name}'s scale holds {operand.headroom:.3g} times its amax: {shares}"


def _misfit(row: Numbers) -> Operand | None:
    """The operand whose scale does the most harm, unless both fit."""
    least, most = _FITTING_HEADROOM
    misfits = [x for x in row.operands if x.headroom and not least <= x.headroom <= most]
    return max(misfits, key=lambda x: 10 * (x.clipped or 0) + (x.flushed or 0), default=None)
