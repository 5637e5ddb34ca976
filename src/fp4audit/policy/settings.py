"""What the user asks of a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fp4audit.audit.model import Audit
from fp4audit.data import load_rules
from fp4audit.figures.links import Links
from fp4audit.patterns import Pattern

SEVERITIES = ("note", "warning", "error")


@dataclass(frozen=True)
class Selection:
    """Some passes of some layers."""

    modules: tuple[Pattern, ...]
    passes: tuple[str, ...]  # none stands for all
    origin: str  # "[[allow]] 2 of fp4audit.toml"

    def matching(self, module: str, pass_: str | None) -> list[Pattern]:
        if self.passes and pass_ not in self.passes:
            return []
        return [pattern for pattern in self.modules if pattern.matches(module)]


@dataclass(frozen=True)
class Expectation(Selection):
    """An entry of the precision map."""

    precision: str


@dataclass(frozen=True)
class Waiver(Selection):
    rule: str | None  # None stands for every rule
    reason: str

    def covers(self, rule: str, module: str, pass_: str | None) -> bool:
        return self.rule in (None, rule) and bool(self.matching(module, pass_))


class Plugin(Protocol):
    """A rule of another package."""

    RULE: str

    def check(self, audit: Audit, settings: "Settings") -> Iterable[object]: ...


@dataclass(frozen=True)
class Settings:
    expect: str | None = None
    fail_on: str = "error"
    allow_high_precision: float | None = None  # percent of the work of GEMMs with no known layer
    # For each rule, the values that replace its defaults.
    rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    kernels: Sequence[Mapping[str, object]] = ()  # the user's own kernel signatures
    precision_map: Sequence[Expectation] = ()  # the last entry that matches wins
    waivers: Sequence[Waiver] = ()
    plugins: Sequence[Plugin] = ()  # the rules of other packages
    expected_by: str = "--expect"  # where `expect` was set
    ranks: frozenset[int] | None = None  # only these were meant to be recorded
    recipe: Mapping[str, object] = field(default_factory=dict)  # its name and options, as pinned
    links: Links | None = None

    @property
    def failing_severities(self) -> tuple[str, ...]:
        return SEVERITIES[SEVERITIES.index(self.fail_on) :]

    @property
    def host_bound_at(self) -> float:
        """The share of idle time from which the host is taken to set a step's pace."""
        return float(self.of("host-bound")["max_idle_share"])

    @property
    def rule_names(self) -> list[str]:
        return [*load_rules("checks"), *(plugin.RULE for plugin in self.plugins)]

    def of(self, rule: str) -> dict[str, Any]:
        """A rule's severity and thresholds."""
        defaults = load_rules("checks").get(rule, {})
        for plugin in self.plugins:
            if rule == plugin.RULE:
                defaults = {"severity": "warning", **getattr(plugin, "DEFAULTS", {})}
        return {**defaults, **self.rules.get(rule, {})}

    def waiver_of(self, rule: str, module: str, pass_: str | None) -> Waiver | None:
        return next((w for w in self.waivers if w.covers(rule, module, pass_)), None)
