"""Which GEMMs the findings are about.

Tables and maps mark these and no others, so that they cannot disagree with the verdict: in a
trace, an output head runs above the request and is no fallback.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fp4audit.audit.model import Gemm
from fp4audit.checks import precision_fallback, unexpected_quantization
from fp4audit.precision import is_low
from fp4audit.verdict.judge import Report


class Mark(NamedTuple):
    name: str
    sign: str
    is_fault: bool


FALLBACK = Mark("fallback", "!", is_fault=True)
UNEXPECTED = Mark("unexpected quantization", "!", is_fault=True)
WAIVED = Mark("waived", "*", is_fault=False)


class _Claim(NamedTuple):
    """A finding's mark for a layer and pass. It need not hold for each of their GEMMs."""

    mark: Mark
    ranks: frozenset[int]
    holds: Callable[[Gemm], bool]


class Marks:
    def __init__(self, report: Report) -> None:
        rules = {
            precision_fallback.RULE: (FALLBACK, report.intent.is_fallback),
            unexpected_quantization.RULE: (UNEXPECTED, report.intent.is_overquantized),
        }
        self._findings = report.findings
        self._claims: dict[tuple[str | None, str], list[_Claim]] = defaultdict(list)
        for finding in (finding for finding in report.findings if finding.rule in rules):
            where, (mark, holds) = finding.where, rules[finding.rule]
            claim = _Claim(
                WAIVED if finding in report.waived else mark, frozenset(where.ranks), holds
            )
            is_of_layers = where.modules and report.audit.run.is_probed
            for module in where.modules if is_of_layers else (*where.modules, None):
                for pass_ in where.passes:
                    self._claims[module, pass_].append(claim)
        self.modules = {module for module, _ in self._claims}

    def named_by(self, rule: str) -> set[str]:
        findings = (finding for finding in self._findings if finding.rule == rule)
        return {module for finding in findings for module in finding.where.modules}

    def of(self, gemm: Gemm) -> Mark | None:
        for claim in self._claims.get((gemm.module, gemm.pass_), ()):
            if gemm.rank in claim.ranks and claim.holds(gemm):
                return claim.mark
        return None


def urgency(mark: Mark | None) -> int:
    return 0 if mark is None else 2 if mark.is_fault else 1


def tone(precision: str, mark: Mark | None) -> str:
    """Chooses the colour of a precision's name in a table."""
    if mark and mark.is_fault:
        return "fault"
    return "low" if is_low(precision) else "quiet"


def precision_name(gemm: Gemm) -> str:
    """Names what ran, with a question mark where only the operands tell."""
    return gemm.executed.upper() + ("?" if gemm.inferred else "")
