"""Loads the rules that other packages offer through an entry point."""

import re
from importlib.metadata import EntryPoint, entry_points

from fp4audit.errors import InputError
from fp4audit.policy.settings import SEVERITIES, Plugin, Settings

GROUP = "fp4audit.checks"


def load_plugins() -> tuple[Plugin, ...]:
    """Loads every plugin. One that fails is an error: skipping it would open its gate."""
    plugins: list[Plugin] = []
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        plugins.append(_load(entry, taken=Settings(plugins=plugins).rule_names))
    return tuple(plugins)


def _load(entry: EntryPoint, taken: list[str]) -> Plugin:
    def refusal(problem: str) -> InputError:
        return InputError(f"the plugin {entry.value} {problem}. Mend or uninstall its package.")

    try:
        plugin: Plugin = entry.load()
    except (Exception, SystemExit) as error:
        raise refusal(f"cannot be loaded: {error!r}") from error
    name, defaults = getattr(plugin, "RULE", None), getattr(plugin, "DEFAULTS", {})
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)):
        raise refusal('needs a RULE in lower case, such as "my-rule"')
    if not callable(getattr(plugin, "check", None)):
        raise refusal("needs a function check(audit, settings)")
    if name in taken:
        raise refusal(f"takes the name of another rule, {name}")
    if not isinstance(defaults, dict) or defaults.get("severity", "warning") not in SEVERITIES:
        raise refusal(f"needs DEFAULTS to be a dict whose severity is one of {SEVERITIES}")
    return plugin
