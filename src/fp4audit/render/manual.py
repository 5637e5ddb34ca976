"""The rules' manual, from their docstrings."""

import inspect
import json

from fp4audit.policy.settings import Settings


def description(rule: object) -> str:
    return inspect.getdoc(rule) or "This rule has no description."


def summary(page: str) -> str:
    """A description's first paragraph, on one line."""
    return " ".join(page.partition("\n\n")[0].split())


def settings_table(rule: str, settings: Settings) -> str:
    """As it would stand in fp4audit.toml."""
    values = settings.of(rule).items()
    lines = (f"{key} = {json.dumps(value, default=str)}" for key, value in values)
    return "\n".join([f"[rules.{rule}]", *lines])
