"""Holds the verdicts on the known faults against what they must be.

The audit is judged twice. With each layer asked for what it really runs, it must pass. With each
asked for its recipe, it must fail on the faulty layers, in every pass, and on no other.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fp4audit.audit.model import OPERANDS, Audit
from fp4audit.checks import RULES, precision_fallback
from fp4audit.doctor.results import OK, UNPROVEN, WRONG, Facts, Result
from fp4audit.patterns import Pattern
from fp4audit.policy.settings import Expectation, Settings
from fp4audit.precision import UNKNOWN, is_low
from fp4audit.verdict.judge import Report, judge
from fp4audit.verdict.numbers import describe
from fp4audit.wording import count, short_kernel, some

_FP8_RECIPES = ("delayed", "current", "block")


class KnownLayer(NamedTuple):
    name: str
    recipe: str
    form: str
    asked: str
    runs: str

    @classmethod
    def named(cls, name: str) -> "KnownLayer":
        recipe, _, rest = name.partition(".")
        form, _, runs = rest.partition(".in_")
        asked, runs = ("fp8" if each in _FP8_RECIPES else each for each in (recipe, runs))
        return cls(name, recipe, form, asked, runs)

    @property
    def is_faulty(self) -> bool:
        return self.runs != self.asked


class Verdicts:
    def __init__(self, audit: Audit, facts: Facts, settings: Settings) -> None:
        """Judges the audit twice. Of `settings`, only the kernel signatures count."""
        self._audit, self._errors = audit, facts.layers
        self._layers = [KnownLayer.named(name) for name in facts.layers]
        self._settings = Settings(kernels=settings.kernels)
        self._healthy = self._judged(lambda layer: layer.runs)
        self._faulty = self._judged(lambda layer: layer.asked)

    def results(self) -> Iterator[Result]:
        for recipe in dict.fromkeys(layer.recipe for layer in self._layers):
            layers = [layer for layer in self._layers if layer.recipe == recipe]
            faults = [Result(recipe, *fault) for layer in layers for fault in self._faults(layer)]
            faults.sort(key=lambda fault: fault.status != WRONG)
            yield faults[0] if faults else Result(recipe, OK, self._proof(layers))
        for finding in self._healthy.findings:
            is_told = self._errors.keys() & set(finding.where.modules)
            if finding.severity == "error" and not is_told:
                yield Result("verdict", WRONG, f"{finding.rule}: {finding.message}")
        # Without kernels, the other gaps only follow from the capture's.
        for gap in self._healthy.precision_gaps if self._audit.kernels else self._audit.gaps:
            yield Result("capture", UNPROVEN, f"{gap.message} {gap.fix or ''}")

    def numbers(self) -> Iterator[Result]:
        """Checks the numbers of each recipe's dense layer. A graph's replay cannot be seen."""
        judged, is_wrong = self._healthy.diagnosis.judged, self._healthy.diagnosis.is_wrong
        wanted = {x.name for x in self._layers if x.form == "dense" and is_low(x.runs)}
        if wrong := next(filter(is_wrong, judged), None):
            yield Result("numbers", WRONG, describe(wrong))
        elif unjudged := wanted - {row.module for row in judged}:
            yield Result("numbers", UNPROVEN, f"not compared in {some(sorted(unjudged))}")
        elif judged:
            yield Result("numbers", OK, f"{count(len(judged), 'GEMM')} match their recipes")

    def _judged(self, precision: Callable[[KnownLayer], str]) -> Report:
        seen = {layer.module for layer in self._audit.layers}
        entries = [
            Expectation((Pattern.parse(layer.name),), (), "doctor", precision(layer))
            for layer in self._layers
            if layer.name in seen
        ]
        return judge(self._audit, replace(self._settings, precision_map=entries), RULES)

    def _faults(self, layer: KnownLayer) -> Iterator[tuple[str, str]]:
        name = layer.name
        gemms = [gemm for gemm in self._audit.gemms if gemm.module == name and gemm.kernel]
        if self._errors[name]:
            yield UNPROVEN, f"{name} failed to run: {self._errors[name]}"
        elif misread := [gemm for gemm in gemms if gemm.executed not in (UNKNOWN, layer.runs)]:
            yield WRONG, f"read as {misread[0].executed} in {name}: {misread[0].kernel}"
        elif {gemm.pass_ for gemm in gemms} != OPERANDS.keys():
            yield UNPROVEN, f"the kernels of {name} were not captured"
        else:
            yield from ((WRONG, each) for each in self._wrong_verdicts(layer))
            for gemm in gemms:
                if gemm.executed == UNKNOWN or gemm.inferred:
                    advice = "add its signature to fp4audit.toml"
                    yield UNPROVEN, f"{gemm.kernel} is not recognised; {advice}"

    def _wrong_verdicts(self, layer: KnownLayer) -> Iterator[str]:
        for finding in (self._healthy if layer.is_faulty else self._faulty).findings:
            if finding.severity == "error" and layer.name in finding.where.modules:
                yield f"{layer.name} should pass, but {finding.rule} says: {finding.message}"
        blamed = {
            pass_
            for finding in self._faulty.findings
            if finding.rule == precision_fallback.RULE and layer.name in finding.where.modules
            for pass_ in finding.where.passes
        }
        if layer.is_faulty and (blamed != OPERANDS.keys() or self._faulty.verdict != "fail"):
            yield f"the fallback of {layer.name} did not fail the audit in every pass"

    def _proof(self, layers: list[KnownLayer]) -> str:
        sound = {layer.name: layer.form for layer in layers if not layer.is_faulty}
        kernels = (short_kernel(g.kernel) for g in self._audit.gemms if g.module in sound)
        proof = f"recognised as {layers[0].asked.upper()} ({', '.join(sound.values())})"
        if wider := [layer.runs.upper() for layer in layers if layer.is_faulty]:
            proof += f", and {count(len(wider), 'fallback')} to {some(wider)} found"
        return f"{proof}: {some(kernels, 1)}"
