from pathlib import Path
from typing import TYPE_CHECKING

import click

from fp4audit.cli.options import config_option, preset_option
from fp4audit.errors import InputError

if TYPE_CHECKING:
    from fp4audit.policy.settings import Settings


@click.command()
@config_option
@preset_option
@click.argument("name", required=False, metavar="[RULE]")
def rules(name: str | None, config: Path | None, preset: str | None) -> None:
    """List the rules, or explain one, with the settings in force."""
    from fp4audit.policy.loading import load_settings
    from fp4audit.render.manual import settings_table, summary
    from fp4audit.wording import nearest

    settings = load_settings(config, preset=preset)
    pages = manual_pages(settings)
    if name is None:
        for rule, page in pages.items():
            click.echo(f"{rule} ({settings.of(rule)['severity']})\n    {summary(page)}")
    elif name in pages:
        click.echo(f"{name}\n\n{pages[name]}\n\n{settings_table(name, settings)}")
    else:
        raise InputError(f"there is no rule {name!r}; the nearest is {nearest(name, pages)!r}")


def manual_pages(settings: "Settings") -> dict[str, str]:
    from fp4audit.checks import RULES
    from fp4audit.compare import diverged, gradient_differs, no_memory_saving, slower
    from fp4audit.render.manual import description
    from fp4audit.watch import slow_harm

    pages = {rule.RULE: description(rule) for rule in RULES}
    pages |= {plugin.RULE: description(plugin) for plugin in settings.plugins}
    of_compare = (no_memory_saving, diverged, gradient_differs, slower)
    pages |= {rule.RULE: description(rule) for rule in of_compare}
    pages |= {rule.RULE: description(rule) for rule in slow_harm.RULES}
    return {name: pages[name] for name in settings.rule_names}
