"""The rules' manual, from their docstrings: for `fp4audit rules`, and as Markdown for docs/."""

import inspect
import json

from fp4audit.checks.finding import Rule
from fp4audit.checks.registry import RULES
from fp4audit.settings import Settings

_GENERATED = "<!-- Generated from the rules' docstrings by UPDATE=1 pytest tests/test_manual.py -->"


def description(rule: Rule) -> str:
    return inspect.getdoc(rule) or "This rule has no description."


def summary(page: str) -> str:
    """A description's first paragraph, on one line."""
    return " ".join(page.partition("\n\n")[0].split())


def settings_table(rule: Rule, settings: Settings) -> str:
    """As it would stand in fp4audit.toml."""
    values = settings.of(rule.RULE).items()
    lines = (f"{key} = {json.dumps(value, default=str)}" for key, value in values)
    return "\n".join([f"[rules.{rule.RULE}]", *lines])


def markdown_pages() -> dict[str, str]:
    """The contents of docs/rules/, by file name."""
    defaults = Settings()
    rows = (
        f"| [`{rule.RULE}`]({rule.RULE}.md) | {defaults.of(rule.RULE)['severity']} "
        f"| {summary(description(rule))} |\n"
        for rule in RULES
    )
    index = (
        f"{_GENERATED}\n\n# Rules\n\n`fp4audit rules RULE` prints a page. "
        "[Policy](../policy.md) tells how to change a severity or a threshold, and how to waive.\n"
        f"\n| Rule | Default | Fires when |\n|---|---|---|\n{''.join(rows)}"
    )
    return {"README.md": index} | {
        f"{rule.RULE}.md": f"{_GENERATED}\n\n# {rule.RULE}\n\n{description(rule)}\n\n"
        f"## Defaults\n\n```toml\n{settings_table(rule, defaults)}\n```\n"
        for rule in RULES
    }
