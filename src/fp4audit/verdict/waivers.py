"""Applies the user's waivers to findings, and words the settings that would accept one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

from fp4audit.audit.model import Audit
from fp4audit.patterns import Pattern, short_patterns
from fp4audit.policy.schema import MAPPABLE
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
    """Writes the table of the settings that accepts a finding, and covers no other layer."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    @cached_property
    def _ran(self) -> dict[str, dict[str, set[str]]]:
        """The precisions of each module's passes."""
        ran: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        calls = set(map(attrgetter("module", "pass_", "executed"), self._audit.gemms))
        for module, pass_, executed in calls:
            if module is not None:
                ran[module][pass_].add(executed)
        return ran

    def precision_of(self, where: Where) -> str | None:
        """The one precision in which all of these passes ran, if a map can ask for it."""
        ran = {
            p for name in where.modules for at in where.passes for p in self._ran[name].get(at, ())
        }
        return ran.pop() if len(ran) == 1 and ran <= set(MAPPABLE) else None

    def table(self, rule: str, where: Where) -> list[str]:
        """An entry of the map if one fits, since unlike a waiver it fails the opposite mistake."""
        has_more_passes = any(self._ran[name].keys() - set(where.passes) for name in where.modules)
        keys = [f"modules = {toml_list(short_patterns(where.modules, self._ran))}"]
        keys += [f"passes = {toml_list(where.passes)}"] if has_more_passes else []
        if rule == "precision-fallback" and (precision := self.precision_of(where)):
            return ["[[precision]]", *keys, f"expect = {toml_string(precision)}"]
        return ["[[allow]]", *keys, f"rule = {toml_string(rule)}", 'reason = ""']

    def offer(self, rule: str, where: Where) -> str:
        """The lines of TOML that end a fix."""
        name, *keys = self.table(rule, where)
        return "\n".join([f"{name}  # if this is meant, add to fp4audit.toml", *keys])
