from pathlib import Path

import click

from fp4audit.cli.options import config_option, preset_option
from fp4audit.errors import InputError


@click.command()
@config_option
@preset_option
@click.argument("name", required=False, metavar="[RULE]")
def rules(name: str | None, config: Path | None, preset: str | None) -> None:
    """List the rules, or explain one, with the settings in force."""
    from fp4audit.checks.manual import description, settings_table, summary
    from fp4audit.checks.registry import all_rules
    from fp4audit.config import load_settings
    from fp4audit.wording import nearest

    settings = load_settings(config, preset=preset)
    known = {rule.RULE: rule for rule in all_rules(settings)}
    if name is None:
        for each, rule in known.items():
            severity = settings.of(each)["severity"]
            click.echo(f"{each} ({severity})\n    {summary(description(rule))}")
    elif name in known:
        rule = known[name]
        click.echo(f"{name}\n\n{description(rule)}\n\n{settings_table(rule, settings)}")
    else:
        raise InputError(f"there is no rule {name!r}; the nearest is {nearest(name, known)!r}")
