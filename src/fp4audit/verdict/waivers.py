"""Applies the user's waivers to findings, and words the waiver that a finding would need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

from fp4audit.audit.model import Audit
from fp4audit.patterns import Pattern, short_patterns
from fp4audit.policy.settings import Waiver
from fp4audit.toml_text import toml_list, toml_string
from fp4audit.verdict.finding import Finding, Where
from fp4audit.wording import count

Used = set[tuple[Waiver, Pattern]]


class Waivers:
    """Applies waivers to findings. It sees no missing evidence, so none can be waived."""

    def __init__(self, waivers: Sequence[Waiver], has_layers: bool) -> None:
        self._waivers, self._has_layers = waivers, has_layers
        self.notes: list[Finding] = []
        self.used: Used = set()

    def apply(self, finding: Finding) -> Iterator[Finding]:
        """What is left of a finding. A note tells of the rest."""
        where = finding.where
        if finding.severity == "note" or not self._waivers:
            yield finding
        elif not (where.modules and self._has_layers):
            yield from self._apply_to_whole(finding)
        else:
            yield from self._apply_by_layer(finding)

    def _apply_to_whole(self, finding: Finding) -> Iterator[Finding]:
        # A share of GEMMs that nobody can name might hold any fallback.
        is_waivable = finding.rule != "precision-fallback"
        for waiver in self._waivers:
            everything = [pattern for pattern in waiver.modules if pattern.text == "*"]
            has_passes = (
                set(finding.where.passes or [""]) <= set(waiver.passes) or not waiver.passes
            )
            if is_waivable and waiver.rule == finding.rule and everything and has_passes:
                self.used.add((waiver, everything[0]))
                self._note(finding, waiver, ())
                return
        yield finding

    def _apply_by_layer(self, finding: Finding) -> Iterator[Finding]:
        waived: dict[Waiver, list[str]] = defaultdict(list)
        standing = []
        for module in finding.where.modules:
            waivers = self._covering(finding, module)
            for waiver in waivers:
                waived[waiver].append(module)
            if not waivers:
                standing.append(module)
        for waiver, modules in waived.items():
            self._note(finding, waiver, tuple(modules))
        if standing and (silenced := len(finding.where.modules) - len(standing)):
            yield replace(
                finding,
                message=f"{finding.message} ({silenced} waived)",
                where=replace(finding.where, modules=tuple(standing)),
            )
        elif standing:
            yield finding

    def _covering(self, finding: Finding, module: str) -> list[Waiver]:
        """The waivers that between them cover all of a finding's passes in one layer, or none."""
        covering: dict[Waiver, None] = {}
        for pass_ in finding.where.passes or (None,):
            waivers = [w for w in self._waivers if w.covers(finding.rule, module, pass_)]
            if not waivers:
                return []
            self.used.update((w, pattern) for w in waivers for pattern in w.matching(module, pass_))
            covering[waivers[0]] = None
        return list(covering)

    def _note(self, finding: Finding, waiver: Waiver, modules: tuple[str, ...]) -> None:
        what = f"{count(len(modules), 'layer')} waived" if modules else "waived"
        self.notes.append(
            Finding(
                finding.rule,
                f"{what} ({waiver.reason})",
                replace(finding.where, modules=modules),
                evidence=(finding.message, f"waived by {waiver.origin}"),
                severity="note",
                step=finding.step,
            )
        )


class WaiverAdvice:
    """Writes the waiver that covers a finding and no other layer."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    @cached_property
    def _passes(self) -> dict[str, set[str]]:
        passes = defaultdict(set)
        for module, pass_ in set(map(attrgetter("module", "pass_"), self._audit.gemms)):
            if module is not None:
                passes[module].add(pass_)
        return passes

    def lines(self, rule: str, where: Where) -> list[str]:
        """The keys of an `[[allow]]` table, but for its reason."""
        has_more_passes = any(self._passes[module] - set(where.passes) for module in where.modules)
        modules = f"modules = {toml_list(short_patterns(where.modules, self._passes))}"
        passes = [f"passes = {toml_list(where.passes)}"] if has_more_passes else []
        return [modules, *passes, f"rule = {toml_string(rule)}"]

    def sentence(self, rule: str, where: Where) -> str:
        keys = ", ".join(self.lines(rule, where))
        return (
            f"or if this is meant, give fp4audit.toml an [[allow]] table with {keys} and a reason"
        )
